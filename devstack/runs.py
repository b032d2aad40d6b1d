"""A DAG run, watched and steered through Airflow's REST API as a user would."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import httpx

if TYPE_CHECKING:
    from devstack.airflow import AirflowStack


_FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")
_ON_EVERY_LINE = (
    "logger",
    "filename",
    "lineno",
    "ti_id",
    "dag_id",
    "run_id",
    "task_id",
    "try_number",
    "map_index",
)


def checked(response: httpx.Response) -> Any:
    """Return the JSON of a successful response, or raise with Airflow's explanation."""
    if not response.is_success:
        request = response.request
        raise RuntimeError(f"{request.method} {request.url.path}: {response.status_code} {response.text[:3000]}")
    return response.json()


@dataclass
class Run:
    stack: AirflowStack = field(repr=False)
    dag_id: str
    run_id: str

    @property
    def state(self) -> str:
        return self._call("GET")["state"]

    @property
    def note(self) -> str | None:
        return self._call("GET")["note"]

    def tasks(self) -> list[dict[str, Any]]:
        """Every task instance, as the REST API describes it."""
        found: list[dict[str, Any]] = []
        while True:
            page = self._call("GET", "/taskInstances", params={"offset": len(found), "order_by": "id"})
            found += page["task_instances"]
            if not page["task_instances"] or len(found) >= page["total_entries"]:
                return found

    def task(self, task_id: str, map_index: int = -1) -> dict[str, Any]:
        """One task instance: `state`, `try_number`, `pid`, `start_date` and so on."""
        return self._call("GET", self._task_path(task_id, map_index))

    def states(self) -> dict[str | tuple[str, int], str | None]:
        """Each task's state, by task id or, for a mapped one, by (task id, map index)."""
        return {_key(task["task_id"], task["map_index"]): task["state"] for task in self.tasks()}

    def wait(self, timeout: float = 120) -> str:
        """Wait for the run to end, and return its state."""
        return self.until(lambda: (state := self.state) in _FINISHED and state, timeout, "the end")

    def wait_task(self, task_id: str, *states: str, map_index: int = -1, timeout: float = 120) -> str:
        """Wait for a task to be in one of `states` (by default, any final one), and return its state."""
        key, wanted = _key(task_id, map_index), states or _FINISHED
        return self.until(lambda: (state := self.states().get(key)) in wanted and state, timeout, f"{key} in {wanted}")

    def until[T](self, predicate: Callable[[], T | None], timeout: float = 120, what: str = "") -> T:
        """Wait for any condition. A timeout shows this run's states and logs."""
        try:
            return self.stack.wait(predicate, timeout=timeout, what=f"{what or predicate} of {self}")
        except TimeoutError as error:
            error.add_note(self.describe())
            raise

    def describe(self) -> str:
        """Each task's state and the end of its log, for a failure's message."""
        lines = []
        for task in self.tasks():
            lines.append(f"--- {_key(task['task_id'], task['map_index'])}: {task['state']}")
            lines += self.log(task["task_id"], task["try_number"], task["map_index"]).splitlines()[-15:]
        return "\n".join(lines)

    def log(self, task_id: str, try_number: int | None = None, map_index: int = -1) -> str:
        """The log so far of one try (by default the latest) and of its triggers, as text."""
        # From the files: for a running task the API would ask a log server, and the stack starts none.
        try_number = self.task(task_id, map_index)["try_number"] if try_number is None else try_number
        folder = self.stack.home / f"logs/dag_id={self.dag_id}/run_id={self.run_id}/task_id={task_id}"
        if map_index >= 0:
            folder /= f"map_index={map_index}"
        files = sorted(folder.glob(f"attempt={try_number}.log*"))
        # What follows the last newline is still being written.
        return "\n".join(_render(line) for file in files for line in file.read_bytes().split(b"\n")[:-1])

    def xcom(self, task_id: str, key: str = "return_value", map_index: int = -1) -> Any:
        path = f"/taskInstances/{task_id}/xcomEntries/{key}"
        params = {"map_index": map_index, "deserialize": True, "stringify": False}
        return self._call("GET", path, params=params)["value"]

    def mark(self, task_id: str, state: str, map_index: int = -1) -> None:
        self._call("PATCH", self._task_path(task_id, map_index), json={"new_state": state})

    def mark_run(self, state: str) -> None:
        self._call("PATCH", json={"state": state})

    def clear(self, task_id: str, *, downstream: bool = False) -> None:
        body = {
            "dag_run_id": self.run_id,
            "task_ids": [task_id],
            "include_downstream": downstream,
            "only_failed": False,
            "dry_run": False,
        }
        checked(self.stack.api.post(f"/api/v2/dags/{self.dag_id}/clearTaskInstances", json=body))

    def clear_run(self, *, only_failed: bool = False) -> None:
        self._call("POST", "/clear", json={"dry_run": False, "only_failed": only_failed})

    @staticmethod
    def _task_path(task_id: str, map_index: int) -> str:
        return f"/taskInstances/{task_id}" + (f"/{map_index}" if map_index >= 0 else "")

    def _call(self, method: str, path: str = "", **kwargs: Any) -> Any:
        url = f"/api/v2/dags/{self.dag_id}/dagRuns/{quote(self.run_id, safe='')}{path}"
        return checked(self.stack.api.request(method, url, **kwargs))


def _key(task_id: str, map_index: int) -> str | tuple[str, int]:
    return task_id if map_index < 0 else (task_id, map_index)


def _render(line: bytes) -> str:
    """One line of a task's log, with its own fields and any exception."""
    try:
        record = json.loads(line)
    except ValueError:  # Written to the file by something other than Airflow's logger.
        return line.decode(errors="replace")
    errors = record.pop("error_detail", None) or []
    head = [str(record.pop(key, "")) for key in ("timestamp", "level", "event")]
    fields = [f"{key}={value}" for key, value in record.items() if key not in _ON_EVERY_LINE]
    return "\n".join([" ".join(head + fields), *(f"{e['exc_type']}: {e['exc_value']}" for e in errors)])
