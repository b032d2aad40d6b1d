"""What `locked` and the mixin make of a task when its DAG is parsed. No server is involved."""

import copy
import functools
import json
import os
import pickle
import subprocess
import sys
from typing import final

import pendulum
import pytest
from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.providers.standard.operators.python import BranchPythonOperator, PythonOperator
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.providers.standard.sensors.bash import BashSensor
from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
from airflow.providers.standard.sensors.filesystem import FileSensor
from airflow.sdk import DAG, BaseOperator, BaseOperatorLink, TaskGroup, task
from airflow.sdk.exceptions import TaskDeferralError
from airflow.serialization.serialized_objects import DagSerialization

from airflow_provider_mysqllock._tasks.guards import is_locked
from airflow_provider_mysqllock.errors import PerRunLockNameWarning
from airflow_provider_mysqllock.groups import MySqlLockTaskGroup
from airflow_provider_mysqllock.links import LOCK_LINKS
from airflow_provider_mysqllock.operators import MySqlLockMixin, MySqlLockOperator, locked
from airflow_provider_mysqllock.operators import locked as alone

LATER = pendulum.datetime(2099, 1, 1)


class Console(BaseOperatorLink):
    name = "Console"

    def get_link(self, operator, *, ti_key):
        return "/console"


class Linked(BaseOperator):
    operator_extra_links = (Console(),)


class LinkedByProperty(BaseOperator):
    @property
    def operator_extra_links(self):
        return (Console(),)


class LinkedByInstance(BaseOperator):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.operator_extra_links = (Console(),)


class LockedLinked(MySqlLockMixin, Linked):
    pass


class LockedBash(MySqlLockMixin, BashOperator):
    pass


class StartsInTriggerer(BaseOperator):
    start_from_trigger = True


@pytest.fixture(autouse=True)
def dag():
    with DAG("wrapping") as dag:
        yield dag


def implemented_elsewhere(): ...


def bash(task_id="t", **kwargs):
    return BashOperator(task_id=task_id, **{"bash_command": "true"} | kwargs)


def mapped_bash(task_id="t"):
    return BashOperator.partial(task_id=task_id).expand(bash_command=["true"])


def round_trip(dag):
    return DagSerialization.from_dict(json.loads(json.dumps(DagSerialization.to_dict(dag))))


def lock_of(operator):
    (guard,) = operator._guards
    return *(getattr(operator, field) for field in guard.fields), guard.options


def test_a_locked_operator_is_the_same_task_of_the_same_kind(dag):
    plain = bash()
    assert locked(plain, lock_name="a") is plain is dag.get_task("t")
    assert isinstance(plain, BashOperator)
    assert plain.template_fields == (*BashOperator.template_fields, "mysql_lock_name", "mysql_lock_conn_id")
    assert "mysql_lock_name" not in bash("other").template_fields


def test_is_locked_knows_every_front_and_a_groups_members(dag):
    def identity(x=0):
        return x

    bash("plain")
    mapped_bash("plain_mapped")
    task(identity, task_id="plain_decorated").expand(x=[1])
    locked(bash("own"), lock_name="a")
    locked(mapped_bash("own_mapped"), lock_name="a")
    LockedBash(task_id="own_mixed", bash_command="true", lock_name="a")
    LockedBash.partial(task_id="own_mixed_mapped", lock_name="a").expand(bash_command=["true"])
    task.mysql_lock(identity, task_id="own_decorated", lock_name="a")()
    task.mysql_lock(identity, task_id="own_decorated_mapped", lock_name="a").expand(x=[1])
    with MySqlLockTaskGroup("g", lock_name="a"):
        members = {bash("member").task_id, mapped_bash("mapped").task_id}
    dag.validate()
    expected = members | {task_id for task_id in dag.task_ids if task_id.startswith("own")}
    assert {operator.task_id for operator in dag.tasks if is_locked(operator)} == expected


def test_serializing_changes_only_the_lock_fields_and_links():
    def serialized(wrap):
        with DAG("d") as dag:
            wrap(bash())
            wrap(mapped_bash("mapped"))
            wrap(BranchPythonOperator(task_id="branch", python_callable=print))
            wrap(BashSensor(task_id="sensor", bash_command="true"))
            wrap(task(lambda x: x, task_id="decorated")).expand(x=[1])
        assert len(round_trip(dag).tasks) == 5
        return [entry["__var"] for entry in DagSerialization.to_dict(dag)["dag"]["tasks"]]

    ours = {"template_fields", "_operator_extra_links", "mysql_lock_name", "mysql_lock_conn_id"}
    with_lock = serialized(locked(lock_name="a", lock_timeout=None))
    for before, after in zip(serialized(lambda operator: operator), with_lock, strict=True):
        assert {key for key in before | after if before.get(key) != after.get(key)} <= ours
        assert "mysql_lock_name" in after["template_fields"]
    assert with_lock == serialized(locked(lock_name="a", lock_timeout=None))  # Or each parse is a new DAG version.


@pytest.mark.parametrize(
    "make",
    [
        lambda: locked(Linked(task_id="t"), lock_name="a"),
        lambda: locked(LinkedByProperty(task_id="t"), lock_name="a"),
        lambda: locked(LinkedByInstance(task_id="t"), lock_name="a"),
        lambda: locked(Linked.partial(task_id="t").expand(doc=["x"]), lock_name="a"),
        lambda: LockedLinked(task_id="t", lock_name="a"),
        lambda: LockedLinked.partial(task_id="t").expand(lock_name=["a"]),
    ],
)
def test_a_task_keeps_its_links_and_gains_the_locks(dag, make):
    make()
    names = [link.name for link in round_trip(dag).get_task("t").operator_extra_links]
    assert sorted(names) == sorted(["Console", *(link.name for link in LOCK_LINKS)])


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_is_locked_too(clone):
    original = locked(Linked(task_id="plain"), lock_name="a", lease=20)
    assert type(clone(original)) is type(original)
    assert lock_of(clone(original)) == lock_of(original)
    mapped = locked(mapped_bash(), lock_name="a", lease=20)
    assert lock_of(clone(mapped).unmap({"bash_command": "true"})) == lock_of(original)


def test_a_pickle_loads_in_a_process_that_has_locked_nothing():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)._guards[0].options.lease)"
    pickled = pickle.dumps(locked(BaseOperator(task_id="t"), lock_name="a", lease=20))
    assert subprocess.check_output([sys.executable, "-c", code], input=pickled).split()[-1] == b"20.0"


def test_parsing_loads_neither_the_driver_nor_the_hook():
    code = """
import sys
from airflow.sdk import DAG, BaseOperator, task
from airflow_provider_mysqllock.operators import MySqlLockOperator, locked
def print_it(): ...
with DAG("d"):
    locked(BaseOperator(task_id="a"), lock_name="a", deferrable=True)
    MySqlLockOperator(task_id="b", python_callable=print, lock_name="a", deferrable=True)
    task.mysql_lock(lock_name="a")(print_it)()
print("loaded:", *(name for name in sys.modules if name == "pymysql" or name.endswith("mysqllock.hooks")))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "loaded:"


@pytest.mark.parametrize(
    "make",
    [
        lambda name: locked(bash(), lock_name=name),
        lambda name: locked(mapped_bash(), lock_name=["b", name]),
        lambda name: locked(BashOperator.partial(task_id="t"), lock_name=name).expand(bash_command=["true"]),
        lambda name: locked(lock_name=name)(task(lambda: 1, task_id="t"))(),
        lambda name: locked(lock_name=name)(task(lambda x: 1)).override(task_id="t").expand(x=[1]),
        lambda name: locked(task(lambda: 1, task_id="t")(), lock_name="a", mysql_conn_id=name),
        lambda name: LockedBash(task_id="t", bash_command="true", lock_name=name),
        lambda name: MySqlLockOperator(task_id="t", python_callable=print, lock_name=name),
    ],
)
def test_an_xcom_arg_makes_a_dependency(dag, make):
    make(bash("choose").output)
    assert round_trip(dag).get_task("t").upstream_task_ids == {"choose"}


@pytest.mark.parametrize(
    "make",
    [
        lambda name: locked(bash(bash_command="job.sh"), lock_name=name),
        lambda name: locked(SQLExecuteQueryOperator(task_id="t", sql="job.sql"), lock_name=name),
        lambda name: LockedBash(task_id="t", bash_command="job.sh", lock_name=name),
        lambda name: MySqlLockOperator(
            task_id="t", python_callable=print, op_args=["job.sql"], templates_exts=[".sql"], lock_name=name
        ),
    ],
)
def test_a_name_that_looks_like_a_template_file_is_a_name(dag, tmp_path, make):
    for file in ("job.sh", "job.sql"):
        (tmp_path / file).write_text("from the file")
    dag.template_searchpath = [str(tmp_path)]
    operator = make(["job.sh", "job.sql", "{{ who }}.sh"])
    dag.resolve_template_files()
    operator.render_template_fields({"who": "acme"})
    assert lock_of(operator)[0] == ["job.sh", "job.sql", "acme.sh"]
    assert "from the file" in str([getattr(operator, field) for field in operator.template_fields])


@pytest.mark.parametrize("kind", [tuple, set, frozenset])
def test_every_kind_of_list_of_names_is_rendered(kind):
    names = kind(["a", "{{ who }}"])
    for operator in (locked(bash(), lock_name=names), LockedBash(task_id="u", bash_command="true", lock_name=names)):
        operator.render_template_fields({"who": "acme"})
        assert sorted(lock_of(operator)[0]) == ["a", "acme"]


def test_a_name_can_use_the_rendered_arguments_of_a_mapped_instance():
    mapped = BashOperator.partial(task_id="t", bash_command="true").expand(env=[{"CUSTOMER": "acme"}])
    operator = locked(mapped, lock_name="c.{{ task.env.CUSTOMER }}").unmap({"env": {"CUSTOMER": "{{ who }}"}})
    operator.render_template_fields({"task": operator, "who": "acme"})
    assert operator.mysql_lock_name == "c.acme"


def test_the_locks_options_and_the_operators_own_stay_apart():
    class Transfer(BaseOperator):
        template_fields = ("mysql_conn_id", "lock_name")

        def __init__(self, *, mysql_conn_id, lock_name, deferrable, **kwargs):
            super().__init__(**kwargs)
            self.mysql_conn_id, self.lock_name, self.deferrable = mysql_conn_id, lock_name, deferrable

    transfer = Transfer(task_id="t", mysql_conn_id="source", lock_name="its own", deferrable=False)
    name, conn_id, options = lock_of(locked(transfer, lock_name="a", mysql_conn_id="locks", deferrable=True))
    assert (name, conn_id, options.deferrable) == ("a", "locks", True)
    assert (transfer.lock_name, transfer.mysql_conn_id, transfer.deferrable) == ("its own", "source", False)
    with pytest.raises(TypeError, match=r"Transfer has an argument 'deferrable' of its own\. Use locked"):
        type(Transfer)("Mixed", (MySqlLockMixin, Transfer), {})


def test_default_args_reach_every_front_alike():
    defaults = {"mysql_conn_id": "billing", "lock_timeout": 5, "on_busy": "fail", "deferrable": True}
    with DAG("d", default_args=defaults), TaskGroup("g", default_args={"lock_timeout": pendulum.duration(minutes=1)}):
        tasks = [
            locked(bash(), lock_name="a", on_busy=" SKIP "),
            locked(mapped_bash("m"), lock_name="a", on_busy="skip").unmap({"bash_command": "true"}),
            MySqlLockOperator(task_id="o", python_callable=print, lock_name="a", on_busy="skip"),
            task.mysql_lock(lock_name="a", on_busy="skip", task_id="d")(lambda: 1)().operator,
        ]
    ((_, conn_id, options),) = set(map(lock_of, tasks))
    assert (conn_id, options.timeout, options.on_busy, options.deferrable) == ("billing", 60, "skip", True)


@pytest.mark.parametrize(
    ("defaults", "given", "expected"),
    [
        ({}, {}, (1, None)),
        ({}, {"max_holders": " 3 ", "on_busy": "Wait"}, (3, "wait")),
        ({}, {"max_holders": None}, (None, None)),
        ({"max_holders": None, "on_busy": "wait"}, {}, (None, "wait")),
        ({"max_holders": None}, {"max_holders": 1}, (1, None)),
        ({"max_holders": 3, "on_busy": "fail"}, {"max_holders": None, "on_busy": None}, (None, None)),
    ],
)
def test_none_is_a_value_of_an_option_on_every_front(defaults, given, expected):
    given = {"lock_name": "a", **given}
    with DAG("d", default_args=defaults):
        decorated = task.mysql_lock(lambda x: x, **given)
        mixed = LockedBash.partial(task_id="mixed", **given).expand(bash_command=["true"])
        tasks = [
            locked(bash(), **given),
            locked(mapped_bash("mapped"), **given).unmap({"bash_command": "true"}),
            MySqlLockOperator(task_id="operator", python_callable=print, **given),
            mixed.unmap({"bash_command": "true"}),
            decorated.override(task_id="called")(1).operator,
            decorated.override(task_id="expanded").expand(x=[1]).operator.unmap({"op_kwargs": {"x": 1}}),
        ]
    got = {
        operator.task_id: (options.max_holders, options.on_busy)
        for operator in tasks
        for options in lock_of(operator)[2:]
    }
    assert got == dict.fromkeys(got, expected)


def test_locking_a_task_function_leaves_the_original_unlocked():
    @task
    def shared():
        """Its doc."""

    first, second = locked(shared, lock_name="a")(), locked(shared, lock_name="b")()
    assert [first.operator.mysql_lock_name, second.operator.mysql_lock_name] == ["a", "b"]
    assert (first.operator.operator_name, first.operator.doc_md) == ("@task", "Its doc.")
    assert not hasattr(shared().operator, "mysql_lock_name")


def test_the_decorator_is_left_out_of_shipped_source_under_any_name():
    # fmt: off
    @alone(
        lock_name="a)",  # A comment (with a bracket.
    )
    @task.virtualenv(system_site_packages=False)
    @final
    def train():
        return "@alone(lock_name='a')"
    # fmt: on

    source = train().operator.get_python_source()
    assert source.split() == ["@final", "def", "train():", "return", "\"@alone(lock_name='a')\""]


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: ApprovalOperator(task_id="t", subject="Go?"), "MySqlLockTaskGroup"),
        (lambda: TriggerDagRunOperator(task_id="t", trigger_dag_id="d"), "Lock that DAG's tasks"),
        (lambda: EmptyOperator(task_id="t"), "Lock the tasks that do the work"),
        (lambda: task.stub(implemented_elsewhere, task_id="t")(), "Lock the tasks that do the work"),
    ],
)
def test_an_operator_that_would_outlive_its_lock_is_refused_with_advice(make, advice):
    with pytest.raises(ValueError, match=f"Task 't' .* cannot be locked: .*{advice}"):
        locked(make(), lock_name="a")


def test_a_sensor_that_defers_by_configuration_can_be_locked():
    code = """
from airflow.providers.standard.sensors.filesystem import FileSensor
from airflow_provider_mysqllock.operators import locked
print(locked(FileSensor(task_id="t", filepath="f"), lock_name="a").deferrable)
"""
    env = {**os.environ, "AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE": "True"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).splitlines()[-1] == "True"


def test_the_mixin_refuses_the_same():
    class LockedApproval(MySqlLockMixin, ApprovalOperator):
        pass

    with pytest.raises(ValueError, match="MySqlLockTaskGroup"):
        LockedApproval(task_id="t", subject="Go?", lock_name="a")


class LockedStarter(MySqlLockMixin, StartsInTriggerer):
    def __init__(self, *, start_from_trigger=True, **kwargs):
        super().__init__(**kwargs)
        self.start_from_trigger = start_from_trigger


@pytest.mark.parametrize(
    "make",
    [
        lambda: locked(StartsInTriggerer(task_id="t"), lock_name="a"),
        lambda: locked(StartsInTriggerer.partial(task_id="t").expand(doc=["x"]), lock_name="a"),
        lambda: locked(DateTimeSensorAsync(task_id="t", target_time=LATER, start_from_trigger=True), lock_name="a"),
        lambda: locked(FileSensor.partial(task_id="t", start_from_trigger=True), lock_name="a").expand(filepath=["f"]),
        lambda: LockedStarter(task_id="t", lock_name="a"),
        lambda: LockedStarter.partial(task_id="t").expand(lock_name=["a"]),
        lambda: LockedStarter.partial(task_id="t", start_from_trigger=True).expand(lock_name=["a"]),
    ],
)
def test_the_scheduler_never_starts_a_locked_task_in_the_triggerer(dag, make):
    make()
    StartsInTriggerer(task_id="plain")
    stored = round_trip(dag)
    assert stored.get_task("plain").start_from_trigger is True
    assert stored.get_task("t").start_from_trigger is False
    assert not getattr(stored.get_task("t"), "partial_kwargs", {}).get("start_from_trigger")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: locked(bash(), lock_name=" "), ValueError, "must not be empty"),
        (lambda: locked(lock_name=None), ValueError, "must be text"),
        (lambda: locked(bash(), lock_name="a", deferrable="maybe"), ValueError, "deferrable must be true or false"),
        (lambda: locked(bash(), lock_name="a", timeout=3), TypeError, "no option 'timeout'.*lock_timeout"),
        (lambda: locked(lock_name="a")(print), TypeError, "Write @locked above @task"),
        (lambda: locked(TaskGroup("g"), lock_name="a"), TypeError, "use MySqlLockTaskGroup"),
        (lambda: locked(PythonOperator, lock_name="a"), TypeError, "takes an operator"),
        (lambda: locked(None, lock_name="a"), TypeError, "takes an operator"),
        (lambda: locked(locked(bash(), lock_name="a"), lock_name="b"), ValueError, "has a lock already"),
        (lambda: locked(LockedLinked(task_id="t", lock_name="a"), lock_name="b"), ValueError, "has a lock already"),
    ],
)
def test_bad_input_is_refused_at_parse_time(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_execute_that_was_replaced_on_the_object_is_refused():
    traced = bash()
    traced.execute = functools.partial(traced.execute)
    with pytest.raises(ValueError, match=r"Task 't' .*execute was replaced"):
        locked(traced, lock_name="a")


def test_a_name_that_changes_with_the_run_warns():
    with pytest.warns(PerRunLockNameWarning):
        locked(bash(), lock_name="export.{{ ds }}")


def test_the_mixed_in_operator_still_gets_its_default_args_and_params():
    with DAG("d", default_args={"bash_command": "true", "cwd": "/a", "retries": 3}, params={"p": 1}):
        operator = LockedBash(task_id="t", lock_name="a", cwd="/b", params={"q": 2})
    assert (operator.bash_command, operator.cwd, operator.retries) == ("true", "/b", 3)
    assert dict(operator.params) == {"p": 1, "q": 2}


def test_a_templated_connection_id_is_rendered():
    for operator in (
        locked(bash(), lock_name="a", mysql_conn_id="{{ who }}"),
        LockedBash(task_id="mixed", bash_command="true", lock_name="a", mysql_conn_id="{{ who }}"),
    ):
        operator.render_template_fields({"who": "acme"})
        assert lock_of(operator)[1] == "acme"


def test_a_task_function_stays_locked_through_partial_and_override():
    function = locked(task(lambda x, y: x, task_id="t"), lock_name="a")
    mapped = function.partial(x=1).override(task_id="u").expand(y=[1]).operator
    assert lock_of(mapped.unmap({"op_kwargs": {"y": 1}}))[0] == "a"


def test_a_trigger_that_raised_fails_even_a_soft_fail_sensor():
    sensor = locked(BashSensor(task_id="t", bash_command="true", soft_fail=True), lock_name="a", deferrable=True)
    with pytest.raises(TaskDeferralError, match="no such connection"):
        sensor.resume_execution("__fail__", {"error": "no such connection"}, {})
