PYTHON ?= python3
# The address of an index with another build of torch, such as the one without CUDA. See docs/install.md.
TORCH_INDEX ?=
BIN := .venv/bin
# The editable install links files one by one, so it is redone whenever a source folder changes.
FOLDERS := $(shell find api core multiplicity analysis verify -type d -not -name __pycache__)

# The lowest version of each library that setup.cfg allows, as in numpy==1.26.
FLOORS := $(shell sed -n '/^install_requires/,/^$$/s/^ *\(.*\)>=/\1==/p' setup.cfg)
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 python -m pytest -q -n 2 --dist loadfile
QUICK := tests/analysis/test_files.py tests/analysis/test_columns.py tests/analysis/test_misread_tables.py \
	tests/multiplicity/test_activation.py tests/api/test_pictures.py --pyargs condensation.analysis

.PHONY: demo test test-floors test-lowest test-newest lint docs install benchmarks

demo: install
	$(BIN)/condensation verify "x^2 tanh(x)" sample:fig5 --plot out/demo.png

test: lint
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PYTEST)

# The light libraries at their floors, laid over the pinned torch. Those floors have wheels only for Python 3.11.
test-floors: .venv/.floors install
	PATH="$(CURDIR)/$(BIN):$$PATH" PYTHONPATH="$(CURDIR)/.venv/floors" $(PYTEST) $(QUICK)

test-lowest: VERSIONS = $(FLOORS)
test-lowest test-newest: test-%:
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/pip install --upgrade -e ".[dev]" --upgrade-strategy eager $(VERSIONS)
	PATH="$(CURDIR)/.venv/$*/bin:$$PATH" $(PYTEST)

lint: .venv/.dev install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev install
	$(BIN)/sphinx-build -q --fail-on-warning --fresh-env docs out/manual

benchmarks: install
	$(BIN)/pip install -c constraints.txt --no-build-isolation -e ".[benchmarks]"
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/beside_training.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/memory.py

install: build/.linked

.venv/.core: setup.cfg constraints.txt
	@$(PYTHON) -c "import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit('The pinned packages need Python 3.11 to 3.14, not %d.%d. Name one, as in: make demo PYTHON=python3.12' % sys.version_info[:2])"
	@echo "Installing into .venv. On Linux, torch brings several GB of CUDA libraries; docs/install.md shows how to do without."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt --upgrade setuptools wheel
	$(if $(TORCH_INDEX),$(BIN)/pip install -c constraints.txt --no-deps --index-url "$(TORCH_INDEX)" torch)
	$(BIN)/pip install -c constraints.txt --no-build-isolation -e .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install -c constraints.txt --no-build-isolation -e ".[dev]"
	touch $@

.venv/.floors: .venv/.dev
	rm -rf .venv/floors
	$(BIN)/pip install --target .venv/floors $(filter-out torch==%,$(FLOORS))
	touch $@

build/.linked: .venv/.core $(FOLDERS)
	$(BIN)/pip install -q --no-deps --no-build-isolation -e .
	touch $@
