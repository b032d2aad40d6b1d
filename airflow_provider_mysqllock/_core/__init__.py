"""Locks, leases and the stopping of work. Nothing in here imports Airflow."""
