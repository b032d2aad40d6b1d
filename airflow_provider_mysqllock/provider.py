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
        "extra-links": ["airflow_provider_mysqllock.links.MySqlLockLink"],
        "cli": ["airflow_provider_mysqllock.cli.get_cli_commands"],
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
                    "failover_delay": {
                        "description": (
                            "Seconds within which work stops if its server is silent, and for which no work starts on "
                            "a server that has just started or become writable. 0 turns both off."
                        ),
                        "version_added": "0.2.0",
                        "type": "float",
                        "example": None,
                        "default": "30",
                    },
                    "conn_ids": {
                        "description": "The connections that the Locks page and the CLI look at, comma-separated.",
                        "version_added": "0.1.0",
                        "type": "string",
                        "example": "mysql_default,billing",
                        "default": "mysql_default",
                    },
                },
            }
        },
    }
