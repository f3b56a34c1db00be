PYTHON ?= python3
BIN := .venv/bin
# The editable install links files one by one, so it is redone whenever a source folder changes.
FOLDERS := $(shell find api core multiplicity analysis verify -type d -not -name __pycache__)

.PHONY: demo test lint install benchmarks

demo: install
	$(BIN)/condensation verify "x^2 tanh(x)" sample:fig5 --plot out/demo.png

test: lint
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2

lint: .venv/.dev install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: install
	$(BIN)/pip install -q -c constraints.txt --no-build-isolation -e ".[benchmarks]"
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/memory.py

install: build/.linked

.venv/.core: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt --upgrade setuptools wheel
	$(BIN)/pip install -q -c constraints.txt --no-build-isolation -e .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install -q -c constraints.txt --no-build-isolation -e ".[dev]"
	touch $@

build/.linked: .venv/.core $(FOLDERS)
	$(BIN)/pip install -q --no-deps --no-build-isolation -e .
	touch $@
