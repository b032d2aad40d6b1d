"""What the operator and the decorator check at parse time."""

import inspect
import runpy
import subprocess
import sys
import warnings

import pytest
from airflow.sdk import DAG, BaseOperator, task

from airflow_provider_mysqllock._core.lock.options import LockOptions
from airflow_provider_mysqllock._tasks.arguments import NOT_GIVEN, OPTIONS
from airflow_provider_mysqllock.errors import PerRunLockNameWarning
from airflow_provider_mysqllock.groups import MySqlLockTaskGroup
from airflow_provider_mysqllock.operators import MySqlLockMixin, MySqlLockOperator, locked


def work(n=0):
    return n


FRONTS = [
    lambda **options: MySqlLockOperator(task_id="t", python_callable=work, **options),
    lambda **options: MySqlLockOperator(task_id="t", python_callable=work, default_args=options),
    lambda **options: MySqlLockOperator.partial(task_id="t", python_callable=work, **options).expand(op_args=[[1]]),
    lambda **options: task.mysql_lock(**options)(work)(),
    lambda **options: task.mysql_lock(**options)(work).expand(n=[1]),
    lambda **options: task.mysql_lock(lock_name="fine")(work).override(**options).expand(n=[1]),
    lambda **options: locked(BaseOperator(task_id="t"), **options),
    lambda **options: locked(BaseOperator.partial(task_id="t"), **options).expand(doc=["a"]),
    lambda **options: locked(**options)(task(work))(),
    lambda **options: MySqlLockTaskGroup("g", **options),
]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lock_name": ""}, "must not be empty"),
        ({"lock_name": None}, "must be text"),
        ({"lock_name": []}, "1 to 1000 names"),
        ({"lock_name": ["{{ params.a }}", "a\0"]}, "NUL"),
        ({"lock_timeout": "soon"}, "lock_timeout must be a number"),
        ({"on_busy": "queue"}, "on_busy must be 'skip', 'fail' or 'wait'"),
        ({"max_holders": 0}, "max_holders must be"),
        ({"lease": 0}, "lease must be between 1 and 86400"),
        ({"mysql_conn_id": None}, "mysql_conn_id must be"),
    ],
)
def test_a_wrong_option_fails_at_parse_time(options, cause):
    for front in FRONTS:
        with DAG("d"), pytest.raises(ValueError, match=cause):
            front(**{"lock_name": "fine", **options})


def test_a_lock_name_is_required():
    with DAG("d"), pytest.raises(TypeError, match="lock_name"):
        task.mysql_lock(work)()


def test_the_decorator_over_another_task_decorator_points_to_locked():
    with pytest.raises(TypeError, match="Write @locked"):
        task.mysql_lock(lock_name="a")(task.bash(work))


@pytest.mark.parametrize("part", ["run_id", "ts", "ds_nodash", "logical_date.year", "ti.try_number", "dag_run.run_id"])
def test_a_name_that_changes_with_the_run_is_warned_of(part):
    for front in FRONTS:
        with DAG("d"), pytest.warns(PerRunLockNameWarning, match="does not exclude other runs"):
            front(lock_name=f"billing.{{{{ {part} }}}}")


@pytest.mark.parametrize("front", FRONTS)
def test_the_warning_points_at_the_line_in_the_dags_file(front):
    with DAG("d"), pytest.warns(PerRunLockNameWarning) as caught:
        front(lock_name="billing.{{ ds }}")
    places = {(warning.filename, warning.lineno) for warning in caught if warning.category is PerRunLockNameWarning}
    assert places == {(__file__, front.__code__.co_firstlineno)}


def test_the_warning_passes_over_an_operator_class_in_another_file(tmp_path):
    (tmp_path / "library.py").write_text(
        "class Own(Base):\n    def __init__(self, **kwargs):\n        super().__init__(**kwargs)\n"
    )
    own = runpy.run_path(str(tmp_path / "library.py"), {"Base": MySqlLockOperator})["Own"]
    with DAG("d"), pytest.warns(PerRunLockNameWarning) as caught:
        own(task_id="t", python_callable=work, lock_name="billing.{{ ds }}")
    assert {warning.filename for warning in caught if warning.category is PerRunLockNameWarning} == {__file__}


def test_the_fronts_take_the_options_of_the_parser_and_leave_their_defaults_to_it():
    parsed = set(inspect.signature(LockOptions.parse).parameters)
    signature = inspect.signature(MySqlLockMixin.__init__).parameters
    assert {name for name, parameter in signature.items() if parameter.default is NOT_GIVEN} == parsed
    assert parsed | {"mysql_conn_id"} == OPTIONS
    assert all(f":param {name}:" in MySqlLockMixin.__doc__ for name in OPTIONS)


@pytest.mark.parametrize("name", ["ds.run_id", "{{ params.ds }}", "{{ params['ts'] }}", "{{ dag.dag_id }}.stats"])
def test_other_names_are_not(name):
    with DAG("d"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        FRONTS[0](lock_name=name)
    assert not [warning for warning in caught if warning.category is PerRunLockNameWarning]


def test_an_xcom_in_the_name_makes_a_dependency():
    with DAG("d"):
        assert FRONTS[0](lock_name=["fixed", task(work)()]).upstream_task_ids == {"work"}


def test_parsing_loads_no_driver_and_opens_no_connection():
    script = (
        "import runpy, sys;"
        "sys.addaudithook(lambda event, _: event == 'socket.connect' and sys.exit('connected'));"
        "runpy.run_path('dags_examples/billing_refresh.py'); runpy.run_path('dags_examples/billing_backfill.py');"
        "sys.exit('pymysql' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
