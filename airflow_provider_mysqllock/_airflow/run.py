"""What Airflow tells a task about itself and its run."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from airflow.sdk import Context

from airflow_provider_mysqllock._airflow import is_later_attempt
from airflow_provider_mysqllock._airflow.record import XCOM_KEY
from airflow_provider_mysqllock._airflow.version import AIRFLOW_VERSION
from airflow_provider_mysqllock._core.lock.names import parse_names

SHORTEST_RESCHEDULE = 10
"""Seconds. Airflow fails a task that is scheduled again before the executor has reported its exit."""

# Airflow 3.2 calls a run that another DAG has triggered a manual one.
_KNOWS_TRIGGERED_RUNS = AIRFLOW_VERSION >= (3, 3)


@dataclass(frozen=True)
class Circumstances:
    """The defaults are those of a first try in a plain scheduled run."""

    is_later_attempt: bool = False
    run_was_cleared: bool = False
    is_backfill: bool = False
    catches_up: bool = False
    is_for_an_asset: bool = False
    is_for_a_partition: bool = False
    was_triggered_by_a_dag: bool = False
    has_own_conf: bool = False
    depends_on_past: bool = False
    is_mapped: bool = False


def circumstances(context: Context) -> Circumstances:
    run: Any = context["dag_run"]
    task: Any = context["task"]
    index = context["ti"].map_index
    # A triggered run has the user of its parent, so one with no user had a parent that nobody started by hand.
    has_no_user = run.run_type == "manual" and not run.triggering_user_name
    return Circumstances(
        is_later_attempt=is_later_attempt(context),
        run_was_cleared=bool(run.clear_number),
        is_backfill=run.run_type == "backfill",
        catches_up=bool(task.dag.catchup),
        is_for_an_asset=run.run_type in ("asset_triggered", "asset_materialization"),
        is_for_a_partition=run.partition_key is not None,
        was_triggered_by_a_dag=run.run_type == "operator_triggered" if _KNOWS_TRIGGERED_RUNS else has_no_user,
        has_own_conf=_differs(run.conf or {}, _defaults(task)),
        depends_on_past=task.depends_on_past or task.wait_for_downstream,
        is_mapped=index is not None and index >= 0,
    )


def may_have_a_parent(context: Context) -> bool:
    return context["dag_run"].run_type == ("operator_triggered" if _KNOWS_TRIGGERED_RUNS else "manual")


def first_start(context: Context) -> float | None:
    """When a try that has been rescheduled first started, in seconds since the epoch."""
    date = context["ti"].get_first_reschedule_date(context)
    return date.timestamp() if date else None


def takes_a_lock(task: Any) -> bool:
    """Whether it is a locked task or a group's hold task. This can be told from a serialized task too."""
    return not {"lock_name", "mysql_lock_name"}.isdisjoint(task.template_fields)


def records_of(ti: Any, task_id: str) -> list[dict[str, Any]]:
    """The records of another task of the run, and of all its instances if it is mapped."""
    found = ti.xcom_pull(task_id, key=XCOM_KEY) or []
    return [record for entry in found for record in (entry if isinstance(entry, list) else [entry])]


def held_in_this_run(context: Context) -> set[str]:
    """The keys of the names that the run's other tasks and groups have held, as far as their records say."""
    keys: set[str] = set()
    for task in filter(takes_a_lock, context["dag"].tasks):
        with suppress(TypeError, KeyError, ValueError):  # Anyone may edit an XCom.
            held = (one for one in records_of(context["ti"], task.task_id) if one["state"] == "holding")
            keys.update(name.key for one in held for name in parse_names(one["names"]))
    return keys


def _defaults(task: Any) -> dict[str, Any]:
    """Airflow writes the run's conf into those of the DAG's params that the task has no copy of."""
    return {key: value for key, value in task.dag.params.dump().items() if key in task.params}


def _differs(conf: dict[str, Any], defaults: dict[str, Any]) -> bool:
    """The UI's form sends every param, changed or not, as JSON."""
    defaults = json.loads(json.dumps(defaults, default=str))
    return any(key not in defaults or value != defaults[key] for key, value in conf.items())
