"""A real Airflow on loopback: API server, schedulers and a triggerer, with a private home and database."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import httpx
import psutil

from devstack import HOST
from devstack.runs import Run, checked
from devstack.servers import Server, free_port
from devstack.wait import until

_CONFIG = {
    "core.load_examples": False,
    "core.dags_are_paused_at_creation": False,
    "core.min_serialized_dag_update_interval": 0,
    "core.hostname_callable": "socket.gethostname",  # The default asks DNS.
    "scheduler.scheduler_idle_sleep_time": 0.4,
    "workers.min_heartbeat_interval": 1,  # A task learns at a heartbeat that it was marked or cleared.
    "workers.execution_api_timeout": 30,
    "mysqllock.failover_delay": 0,  # The servers have only just started.
    "api.host": HOST,
    "api.expose_stacktrace": True,  # Otherwise an answer does not say which database error it was.
    "logging.colored_console_log": False,
}

# Without cached bytecode, every task would compile what it imports.
_NOT_INHERITED = ("AIRFLOW", "PYTEST", "PYTHONDONTWRITEBYTECODE")

# While most task instances are deferred, MySQL runs the triggerer's clean-up through this index, and so locks a row's
# index entry before the row. The scheduler locks them the other way round, and exits on the deadlock. Airflow's
# queries name the index, so it has to exist.
_NO_STATE_INDEX = "ALTER TABLE task_instance DROP INDEX ti_state, ADD INDEX ti_state (id)"

_LOCAL_SETTINGS = """\
from importlib.metadata import version

# Airflow 3.2 refuses a MySQL metadata database unless mysqlclient imports, even when it uses PyMySQL.
if version("apache-airflow").startswith("3.2."):
    import pymysql

    pymysql.install_as_MySQLdb()
    import MySQLdb.converters

    MySQLdb.converters.DateTime2literal = pymysql.converters.escape_datetime
"""


class _RepeatAfterDeadlock(httpx.HTTPTransport):
    """Send a request again if MySQL rolled it back to end a deadlock, as a user would click again.

    To mark or clear, Airflow's API locks task instances and then their run. Its scheduler locks them the other way
    round, in any DAG. The scheduler repeats its own transaction when it loses, but the API answers with a 500.
    """

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        for _ in range(5):
            response = super().handle_request(request)
            if not (response.is_server_error and b"(1213, 'Deadlock found" in response.read()):
                break
        return response


class AirflowStack:
    """An Airflow that runs inside a `with` block and leaves no process, file or database behind.

    There is no DAG processor: Airflow knows the DAG files given to `load`, and no others. DAG files
    and tasks find the directory `scratch` in the environment variable `SCRATCH_DIR`.

    :param server: the MySQL server that gets the metadata database.
    :param folders: where `load` finds DAG files. These may import the modules beside them.
    :param connections: connection id to JSON, as `Server.connection_json` gives it.
    :param parallelism: task slots for each scheduler.
    :param config: more settings, as `{"section.option": value}`.
    :param env: more environment variables.
    :param users: name to role (viewer, user, op), besides `admin`. Their passwords are in `passwords`.
    :param python: the interpreter whose Airflow runs.
    :param local_settings: more source for `airflow_local_settings.py`, such as cluster policies.
    """

    def __init__(
        self,
        server: Server,
        folders: Iterable[Path] = (),
        *,
        connections: Mapping[str, str] = {},
        schedulers: int = 2,
        parallelism: int = 8,
        triggerer: bool = True,
        config: Mapping[str, Any] = {},
        env: Mapping[str, str] = {},
        users: Mapping[str, str] = {},
        python: str | Path = sys.executable,
        local_settings: str = "",
    ) -> None:
        self.server = server
        self.database = f"airflow_{secrets.token_hex(4)}"
        self._folders = list(folders)
        self._python = Path(python)
        self._local_settings = _LOCAL_SETTINGS + local_settings
        self._roles = {"admin": "admin", **users}
        self.passwords = {user: secrets.token_hex(8) for user in self._roles}
        self._config = {**_CONFIG, "core.parallelism": parallelism, **config}
        self._extra_env = {f"AIRFLOW_CONN_{key.upper()}": value for key, value in connections.items()}
        self._extra_env.update(env)
        self._commands = {
            "api-server": ["api-server"],
            **{f"scheduler-{n + 1}": ["scheduler", "--skip-serve-logs"] for n in range(schedulers)},
            **({"triggerer": ["triggerer", "--skip-serve-logs"]} if triggerer else {}),
        }
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._stopped: list[subprocess.Popen[bytes]] = []
        self._loaded: dict[str, bytes] = {}

    def __enter__(self) -> Self:
        with ExitStack() as self._cleanup:
            self.home = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="airflow-")))
            self.scratch = self.home / "scratch"
            self.scratch.mkdir()
            (self.home / "config").mkdir()
            (self.home / "config" / "airflow_local_settings.py").write_text(self._local_settings)
            (self.home / "simple_auth_manager_passwords.json.generated").write_text(json.dumps(self.passwords))
            self.env = self._environment(self._start_services())
            self._cleanup.callback(self._kill_everything)
            self._migrate()
            for name in self._commands:
                self._start(name)
            self._wait_for_jobs(sum(name.startswith(("scheduler", "triggerer")) for name in self._commands))
            self.wait(self._api_is_up, timeout=180, what="the API server")
            self.api = self.login("admin")
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def load(self, *files: str | Path) -> None:
        """Make Airflow read DAG files, given by name in one of the folders or by absolute path.

        A call takes seconds unless every file is loaded and unchanged, so name several at once.
        """
        contents = {path.name: path.read_bytes() for path in map(self._find, files)}
        changed = [name for name, content in contents.items() if self._loaded.get(name) != content]
        dags = self.home / "dags"
        dags.mkdir(exist_ok=True)
        for folder in self._folders:
            for module in folder.glob("*.py"):
                if not (dags / module.name).exists():
                    shutil.copy(module, dags)
        for name in changed:
            (dags / name).write_bytes(contents[name])
        if changed:
            self._show_only(changed)
            self.cli("dags", "reserialize")
        self._show_only(contents)  # For commands that read the folder, such as `tasks test`.
        failed = self.metadata("SELECT filename, stacktrace FROM import_error")
        if errors := [trace for file, trace in failed if Path(file).name in changed]:
            raise ImportError("\n".join(errors))
        self._loaded |= contents

    def trigger(self, dag_id: str, conf: Mapping[str, Any] | None = None, **fields: Any) -> Run:
        """Start a run. `fields` are more of the REST API's, such as `dag_run_id` or `note`."""
        body = {"logical_date": None, "conf": conf or {}, **fields}
        run = checked(self.api.post(f"/api/v2/dags/{dag_id}/dagRuns", json=body))
        return Run(self, dag_id, run["dag_run_id"])

    def pause(self, dag_id: str, paused: bool = True) -> None:
        checked(self.api.patch(f"/api/v2/dags/{dag_id}", json={"is_paused": paused}))

    def create_pool(self, name: str, slots: int) -> None:
        checked(self.api.post("/api/v2/pools", json={"name": name, "slots": slots}))

    def resize_pool(self, name: str, slots: int) -> None:
        checked(self.api.patch(f"/api/v2/pools/{name}", json={"pool": name, "slots": slots, "include_deferred": False}))

    def stop(self, part: str, *, wait: bool = True) -> None:
        """Stop "triggerer" or "scheduler-1" as a deployment would. A scheduler exits only when its tasks have ended."""
        process = self._processes.pop(part)
        self._stopped.append(process)
        process.terminate()
        if wait:
            process.wait(timeout=60)

    def start(self, part: str) -> None:
        """Start a part that was stopped, with `env` as it is now, and return when it runs."""
        [(last_job,)] = self.metadata("SELECT MAX(id) FROM job")
        self._start(part)
        self._wait_for_jobs(1, after=last_job)

    def restart_triggerer(self) -> None:
        self.stop("triggerer")
        self.start("triggerer")

    def login(self, user: str) -> httpx.Client:
        """A client for the API server, logged in as `user`."""
        client = httpx.Client(base_url=self.url, timeout=60, trust_env=False, transport=_RepeatAfterDeadlock())
        self._cleanup.enter_context(client)
        answer = client.post("/auth/token", json={"username": user, "password": self.passwords[user]})
        client.headers["Authorization"] = f"Bearer {checked(answer)['access_token']}"
        return client

    def cli(self, *args: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Run an `airflow` command against this stack, capturing its output."""
        result = subprocess.run(
            self._command(args),
            env=self.env,
            cwd=self.home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if check and result.returncode:
            raise RuntimeError(f"airflow {' '.join(args)} failed:\n{result.stdout}{result.stderr}")
        return result

    def metadata(self, query: str) -> list[tuple[Any, ...]]:
        """Run one statement on Airflow's own database, and return its rows."""
        return self.server.sql(query, database=self.database)

    def wait[T](self, predicate: Callable[[], T | None], *, timeout: float, what: str) -> T:
        """Like `until`, but gives up at once if a part of Airflow exits, and shows the parts' logs."""

        def check() -> T | None:
            for name, process in self._processes.items():
                if process.poll() is not None:
                    status = self.server.sql("SHOW ENGINE INNODB STATUS")[0][2]
                    deadlock = status.partition("LATEST DETECTED DEADLOCK")[2].partition("\nTRANSACTIONS\n")[0]
                    raise RuntimeError(f"Airflow's {name} exited:\n{self._tail(name, 60)}{deadlock}")
            return predicate()

        try:
            return until(check, timeout, what, interval=0.25)
        except TimeoutError as error:
            for name in self._processes:
                error.add_note(f"--- {name}\n{self._tail(name, 6)}")
            raise

    def _start_services(self) -> dict[str, Any]:
        """Prepare what Airflow needs outside itself, and return the settings that lead to it."""
        name, password = self.database, secrets.token_hex(12)
        self.server.sql(f"CREATE DATABASE {name} CHARACTER SET utf8mb4 COLLATE utf8mb4_unicode_ci")
        self._cleanup.callback(self.server.sql, f"DROP DATABASE {name}")
        self.server.sql(f"CREATE USER {name} IDENTIFIED BY %s", [password])
        self._cleanup.callback(self.server.sql, f"DROP USER {name}")
        self.server.sql(f"GRANT ALL ON {name}.* TO {name}")
        url = f"mysql+pymysql://{name}:{password}@{self.server.host}:{self.server.port}/{name}"
        return {"database.sql_alchemy_conn": url}

    def _migrate(self) -> None:
        self.cli("db", "migrate")
        if "triggerer" in self._commands:
            self.metadata(_NO_STATE_INDEX)

    def _environment(self, services: Mapping[str, Any]) -> dict[str, str]:
        port = free_port()
        self.url = f"http://{HOST}:{port}"
        config = {
            **services,
            "api.port": port,
            "api.base_url": self.url,
            "core.simple_auth_manager_users": ",".join(map(":".join, self._roles.items())),
            "api_auth.jwt_secret": secrets.token_hex(32),
            **self._config,
        }
        return {
            **{key: value for key, value in os.environ.items() if not key.startswith(_NOT_INHERITED)},
            **{f"AIRFLOW__{key.replace('.', '__').upper()}": str(value) for key, value in config.items()},
            "AIRFLOW_HOME": str(self.home),
            "SCRATCH_DIR": str(self.scratch),
            "PATH": os.pathsep.join([str(self._python.parent), *os.get_exec_path()]),
            "no_proxy": ",".join(filter(None, [HOST, os.environ.get("no_proxy")])),
            # setproctitle would otherwise overwrite the environment that `_kill_everything` reads.
            "SPT_NOENV": "1",
            **self._extra_env,
        }

    def _show_only(self, names: Iterable[str]) -> None:
        (self.home / "dags" / ".airflowignore").write_text("*\n" + "".join(f"!{name}\n" for name in names))

    def _find(self, file: str | Path) -> Path:
        candidates = {Path(file)} if Path(file).is_absolute() else {folder / file for folder in self._folders}
        found = [path for path in candidates if path.is_file()]
        if len(found) != 1:
            raise FileNotFoundError(f"Exactly one of these must exist: {', '.join(map(str, candidates))}")
        return found[0]

    def _command(self, args: Iterable[str]) -> list[str]:
        return [str(self._python.with_name("airflow")), *args]

    def _start(self, name: str) -> None:
        with (self.home / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                self._command(self._commands[name]),
                env=self.env,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _tail(self, name: str, lines: int) -> str:
        return "\n".join((self.home / f"{name}.log").read_text(errors="replace").splitlines()[-lines:])

    def _wait_for_jobs(self, count: int, after: int = 0) -> None:
        query = f"SELECT id FROM job WHERE state = 'running' AND id > {after}"
        self.wait(lambda: len(self.metadata(query)) >= count, timeout=180, what="Airflow's jobs")

    def _api_is_up(self) -> bool:
        try:
            return httpx.get(f"{self.url}/api/v2/version", trust_env=False).is_success
        except httpx.TransportError:
            return False

    def _kill_everything(self) -> None:
        """Kill this stack's processes, known by their private home: tasks leave the process tree."""

        def none_left() -> bool:
            found = False
            for process in psutil.process_iter(["environ"]):
                if (process.info["environ"] or {}).get("AIRFLOW_HOME") == str(self.home):
                    found = True
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            return not found

        until(none_left, what="Airflow's processes to exit")
        for process in (*self._processes.values(), *self._stopped):
            process.kill()
            process.wait()
