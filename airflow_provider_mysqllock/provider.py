"""What Airflow's provider manager reads. Every `airflow` command imports this, so it imports nothing."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-provider-mysqllock",
        "name": "MySQL Lock",
        "description": "Run tasks under MySQL named locks.",
    }
