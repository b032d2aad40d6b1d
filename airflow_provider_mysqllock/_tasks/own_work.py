"""Whether a task that finds its lock busy may be skipped: only if another run can stand in for it."""

from airflow_provider_mysqllock._airflow.run import Circumstances
from airflow_provider_mysqllock._core.lock.options import OnBusy


def reason_to_wait(
    on_busy: OnBusy | None,
    task: Circumstances,
    *,
    met_own_run: bool = False,
    follows_a_lock: bool = False,
    group_reason: str | None = None,
) -> str:
    """Why the task waits past its ``lock_timeout``, to follow "since". Empty if it skips or fails then.

    :param met_own_run: it has found the lock held by a task of its own run.
    :param follows_a_lock: it comes after a locked task or group of its run, or is a member of one.
    :param group_reason: work of its own that a group knows of.
    """
    never_skipped = {
        "this task is a retry or was cleared": task.is_later_attempt,
        "this run was cleared": task.run_was_cleared,
    }
    own_work = {
        "this run is a backfill": task.is_backfill,
        "this DAG has catchup=True": task.catches_up,
        "this run was started for an asset": task.is_for_an_asset,
        "this run is for a partition": task.is_for_a_partition,
        "this run was triggered by another DAG": task.was_triggered_by_a_dag,
        "this run has a conf of its own": task.has_own_conf,
        "this task depends on its past runs": task.depends_on_past,
        "this task is a mapped instance": task.is_mapped,
        "this run has already worked under a lock": follows_a_lock,
        group_reason or "": bool(group_reason),
    }
    reasons = {
        "wait": {"on_busy is 'wait'": True},
        "fail": {},
        "skip": never_skipped,
        None: never_skipped | own_work,
    }[on_busy] | {"it has met a holder from its own run": met_own_run}
    return next((reason for reason, applies in reasons.items() if applies), "")
