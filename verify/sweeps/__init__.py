"""Grids of checks, run on any executor."""

from condensation.verify.sweeps._config import read_config, write_csv
from condensation.verify.sweeps._sweep import sweep

__all__ = ["read_config", "sweep", "write_csv"]
