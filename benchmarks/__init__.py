"""Benchmarks. `python -m benchmarks` runs each public module here."""
