"""Grids of checks, run on any executor."""

from condensation.verify.sweeps._config import read_config, write_csv
from condensation.verify.sweeps._load import load_sweep
from condensation.verify.sweeps._sweep import sweep

__all__ = ["load_sweep", "read_config", "sweep", "write_csv"]
