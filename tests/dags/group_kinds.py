"""Groups that share a name, trigger other DAGs or have work of their own."""

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, task
from group_steps import LOCK, group, step

from airflow_provider_mysqllock.hooks import get_current_lock
from airflow_provider_mysqllock.operators import locked


def plain(dag_id):
    """A DAG whose runs have no work of their own, as long as their conf equals these params."""
    return DAG(dag_id, params={"lock": dag_id, "conn": "mysql"})


with plain("group_plain"), group():
    step("a")

with plain("group_own_past"), group():
    step("a") >> step("b", depends_on_past=True)

with plain("group_own_inner"), group("outer", lock_name="group_own_inner.outer"), group():
    step("a")

with plain("group_own_second"):
    with group():
        drop = step("drop").as_teardown()
    # A task before a teardown decides the run, so the hold task gets no edge from it.
    locked(step("first"), lock_name="group_own_second.first", mysql_conn_id="mysql") >> drop

for dag_id, max_holders in {"group_reader": None, "group_one_of_two": 2, "group_writer": 1}.items():
    with DAG(dag_id), group(max_holders=max_holders):
        step("a")
        if max_holders == 2:
            step("b")

with DAG("group_fenced"), group():

    @task
    def token():
        return get_current_lock().fencing_token

    token.override(task_id="a")() >> token.override(task_id="b")()

with DAG("group_parent"), group():
    TriggerDagRunOperator(
        task_id="trigger",
        trigger_dag_id="{{ 'group_child' }}",
        conf={"lock": LOCK["lock_name"]},
        wait_for_completion=True,
        poke_interval=1,
    )

with DAG("group_child"):
    locked(step("a"), **LOCK)

with DAG("group_no_slot_at_first"), group():
    step("a", pool="group_closed")

with DAG("group_no_slot_later"), group():
    step("a") >> step("b", pool="group_closed_later")

OTHER = {**LOCK, "lock_name": "{{ dag_run.conf.other }}"}

with DAG("group_then_task"), group():
    step("a") >> locked(step("b"), **OTHER)

with DAG("group_then_group"), group():
    first = step("a")
    with group("inner", **OTHER):
        first >> step("b")
