"""Airflow's version, for the code that differs between its releases."""

import airflow

AIRFLOW_VERSION = tuple(map(int, airflow.__version__.split(".")[:2]))
"""The major and minor number, such as ``(3, 4)``."""
