"""The Locks page and its API. Airflow leaves a plugin's routes open, so the app itself asks for the login."""

from pathlib import Path
from typing import Annotated

from airflow.api_fastapi.core_api.security import GetUserDep, get_user
from fastapi import Depends, FastAPI, HTTPException, Query, Response
from fastapi.responses import FileResponse
from pydantic import TypeAdapter

from airflow_provider_mysqllock._overview import connections, gather
from airflow_provider_mysqllock._overview.model import Overview
from airflow_provider_mysqllock._ui.access import Access

_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; frame-ancestors 'self'"
    ),
    "Cache-Control": "no-store",
}
_OVERVIEW = TypeAdapter(Overview)

Id = Annotated[str | None, Query(max_length=250, pattern="^[^\x00]*$")]

app = FastAPI(openapi_url=None, dependencies=[Depends(get_user)])


@app.get("/api/locks")
def locks(
    user: GetUserDep,
    dag_id: Id = None,
    run_id: Id = None,
    task_id: Id = None,
    map_index: Annotated[int, Query(ge=-1, lt=2**31)] = -1,
) -> Response:
    """Everything, or what concerns the locks of one task instance."""
    access = Access(user)
    task = None
    if dag_id or run_id or task_id:
        if not (dag_id and run_id and task_id):
            raise HTTPException(422, "To narrow to a task instance, give all of dag_id, run_id and task_id.")
        if not access.may_read_dag(dag_id):
            raise HTTPException(403, f"You may not read the DAG {dag_id!r}.")
        task = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": map_index}
    overview = access.restrict(gather(connections.configured(), task=task))
    return Response(_OVERVIEW.dump_json(overview), media_type="application/json", headers=_HEADERS)


@app.get("/")
@app.get("/{file}")
def page(file: str = "index.html") -> FileResponse:
    if file not in _FILES:
        raise HTTPException(404)
    return FileResponse(_FILES[file], headers=_HEADERS)
