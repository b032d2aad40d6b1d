"""Private database servers, Airflow and a faulty network, for the demo, tests and benchmarks."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOST = "127.0.0.1"
