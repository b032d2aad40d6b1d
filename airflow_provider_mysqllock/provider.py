"""What Airflow's provider manager reads. Every `airflow` command imports this, so it imports nothing."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-provider-mysqllock",
        "name": "MySQL Lock",
        "description": "Run tasks under MySQL named locks.",
        "task-decorators": [
            {"name": "mysql_lock", "class-name": "airflow_provider_mysqllock.decorators.mysql_lock_task"}
        ],
        "config": {
            "mysqllock": {
                "description": "MySQL named locks.",
                "options": {
                    "lease": {
                        "description": "Seconds for which a holder that has vanished keeps its lock.",
                        "version_added": "0.1.0",
                        "type": "float",
                        "example": None,
                        "default": "300",
                    },
                },
            }
        },
    }
