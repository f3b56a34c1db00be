"""Data intake: arrays, tables and files."""
