"""Run Airflow tasks under MySQL named locks."""
