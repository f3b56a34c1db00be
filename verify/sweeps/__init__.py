"""Grids of checks, run on any executor."""
