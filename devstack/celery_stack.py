"""Airflow as most deployments run it: its metadata in Postgres, and its tasks on a Celery worker behind Redis."""

import secrets
import subprocess
from typing import Any

import sqlalchemy

from devstack import HOST, servers
from devstack.airflow import AirflowStack
from devstack.postgres import postgres


class CeleryStack(AirflowStack):
    """Takes the arguments of `AirflowStack`, whose `server` then holds only locks."""

    def metadata(self, query: str) -> list[tuple[Any, ...]]:
        with sqlalchemy.create_engine(self._postgres_url, poolclass=sqlalchemy.NullPool).connect() as connection:
            return list(map(tuple, connection.exec_driver_sql(query)))

    def _start_services(self) -> dict[str, Any]:
        fields = self._cleanup.enter_context(postgres())
        self._postgres_url = "postgresql://{login}:{password}@{host}:{port}/{schema}".format(**fields)
        self._commands["worker"] = ["celery", "worker", "--skip-serve-logs", "--without-mingle", "--without-gossip"]
        return {
            "database.sql_alchemy_conn": self._postgres_url,
            "core.executor": "CeleryExecutor",
            "celery.broker_url": self._start_redis(),
            "celery.worker_concurrency": self._config["core.parallelism"],
        }

    def _migrate(self) -> None:
        self.cli("db", "migrate")

    def _start_redis(self) -> str:
        password, port = secrets.token_hex(12), servers.free_port()
        settings = self.home / "redis.conf"
        settings.write_text(f'bind {HOST}\nport {port}\nrequirepass {password}\nsave ""\nlogfile redis.log\n')
        redis = subprocess.Popen([servers.find_program("redis-server"), settings], cwd=self.home)
        self._cleanup.enter_context(redis)
        self._cleanup.callback(redis.kill)
        return f"redis://:{password}@{HOST}:{port}/0"
