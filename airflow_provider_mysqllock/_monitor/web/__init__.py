"""The Locks page and its API. Airflow leaves a plugin's routes open, so the app itself asks for the login."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import Annotated, Any

from airflow.api_fastapi.core_api.security import GetUserDep, get_user
from fastapi import Depends, FastAPI, HTTPException, Query, Response
from fastapi.responses import FileResponse
from pydantic import TypeAdapter

from airflow_provider_mysqllock._airflow.metadata import END_OF_TIME
from airflow_provider_mysqllock._core.lock.names import MAX_NAME_LENGTH
from airflow_provider_mysqllock._monitor.overview import connections, gather, history
from airflow_provider_mysqllock._monitor.overview.model import History, Overview
from airflow_provider_mysqllock._monitor.web.access import Access

_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; frame-ancestors 'self'"
    ),
    "Cache-Control": "no-store",
}
_OVERVIEW = TypeAdapter(Overview)
_HISTORY = TypeAdapter(History)
# Requests that wait for a dead server would take all of FastAPI's threads, which tasks' heartbeats need.
_THREADS = ThreadPoolExecutor(connections.READERS, "mysqllock-page")

Id = Annotated[str | None, Query(max_length=250, pattern="^[^\x00]*$")]

app = FastAPI(openapi_url=None, dependencies=[Depends(get_user)])


async def _focus(
    dag_id: Id = None,
    run_id: Id = None,
    task_id: Id = None,
    map_index: Annotated[int | None, Query(ge=-1, lt=2**31)] = None,
) -> dict[str, Any]:
    """The DAG, run, task or task instance to whose locks a request is narrowed."""
    given = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": map_index}
    focus = {key: value for key, value in given.items() if value not in (None, "")}
    if focus and not dag_id:
        raise HTTPException(422, "To narrow to a run or a task, give its dag_id too.")
    return focus


Focus = Annotated[dict[str, Any], Depends(_focus)]


@app.get("/api/locks")
async def locks(user: GetUserDep, focus: Focus) -> Response:
    return await _answer(
        user, focus, lambda access: _OVERVIEW.dump_json(access.restrict(gather(connections.configured(), task=focus)))
    )


@app.get("/api/history")
async def past(
    user: GetUserDep,
    focus: Focus,
    hours: Annotated[float, Query(gt=0, le=history.MAX_HOURS)] = 24,
    until: Annotated[float | None, Query(gt=0, lt=END_OF_TIME)] = None,
    search: Annotated[str, Query(max_length=MAX_NAME_LENGTH)] = "",
) -> Response:
    def read(access: Access) -> bytes:
        return _HISTORY.dump_json(history.read(access.may_read_dag, hours, until, task=focus, search=search))

    return await _answer(user, focus, read)


async def _answer(user: Any, focus: dict[str, Any], read: Callable[[Access], bytes]) -> Response:
    def read_if_allowed() -> bytes:
        access = Access(user)
        if focus and not access.may_read_dag(focus["dag_id"]):
            raise HTTPException(403, f"You may not read the DAG {focus['dag_id']!r}.")
        return read(access)

    body = await asyncio.wrap_future(_THREADS.submit(copy_context().run, read_if_allowed))
    return Response(body, media_type="application/json", headers=_HEADERS)


@app.get("/")
@app.get("/{file}")
def page(file: str = "index.html") -> FileResponse:
    if file not in _FILES:
        raise HTTPException(404)
    return FileResponse(_FILES[file], headers=_HEADERS)
