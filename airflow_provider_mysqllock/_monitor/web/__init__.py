"""The Locks page and its API. Airflow leaves a plugin's routes open, so the app itself asks for the login."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import Annotated, Any

from airflow.api_fastapi.core_api.security import GetUserDep, get_user
from fastapi import Depends, FastAPI, HTTPException, Query, Response
from fastapi.responses import FileResponse
from pydantic import TypeAdapter

from airflow_provider_mysqllock._monitor.overview import connections, gather
from airflow_provider_mysqllock._monitor.overview.model import Overview
from airflow_provider_mysqllock._monitor.web.access import Access

_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; frame-ancestors 'self'"
    ),
    "Cache-Control": "no-store",
}
_OVERVIEW = TypeAdapter(Overview)
# Not FastAPI's threads: requests that wait for a dead server would take them all, and tasks' heartbeats need them.
_THREADS = ThreadPoolExecutor(connections.READERS, "mysqllock-page")

Id = Annotated[str | None, Query(max_length=250, pattern="^[^\x00]*$")]

app = FastAPI(openapi_url=None, dependencies=[Depends(get_user)])


@app.get("/api/locks")
async def locks(
    user: GetUserDep,
    dag_id: Id = None,
    run_id: Id = None,
    task_id: Id = None,
    map_index: Annotated[int, Query(ge=-1, lt=2**31)] = -1,
) -> Response:
    """Everything, or what concerns the locks of one task instance."""
    task = None
    if dag_id or run_id or task_id:
        if not (dag_id and run_id and task_id):
            raise HTTPException(422, "To narrow to a task instance, give all of dag_id, run_id and task_id.")
        task = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": map_index}
    body = await asyncio.wrap_future(_THREADS.submit(copy_context().run, _overview_for, user, task))
    return Response(body, media_type="application/json", headers=_HEADERS)


def _overview_for(user: Any, task: dict[str, Any] | None) -> bytes:
    access = Access(user)
    if task and not access.may_read_dag(task["dag_id"]):
        raise HTTPException(403, f"You may not read the DAG {task['dag_id']!r}.")
    return _OVERVIEW.dump_json(access.restrict(gather(connections.configured(), task=task)))


@app.get("/")
@app.get("/{file}")
def page(file: str = "index.html") -> FileResponse:
    if file not in _FILES:
        raise HTTPException(404)
    return FileResponse(_FILES[file], headers=_HEADERS)
