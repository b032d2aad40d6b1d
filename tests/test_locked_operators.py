"""`locked` and the mixin under real schedulers."""

import subprocess
import sys
import time
import uuid

import pytest
from holders import owner
from rivals import held, overlaps

from airflow_provider_mysqllock.hooks import MySqlLockHook
from devstack.wait import until

# No more than eight: all wait on workers at once, and one scheduler may queue them all on its eight slots.
KINDS = [
    *((task_id, -1) for task_id in ("bash", "sql", "virtualenv", "external", "branch", "sensor", "mixin")),
    ("mapped", 0),
]
EXAMPLES = ["lock_any_operator", "lock_per_customer", "lock_own_operator", "wait_without_a_slot"]


@pytest.fixture(scope="module")
def start(airflow, mysql):
    """Start a run with a lock name of its own, which is also its run id."""
    mysql.sql("CREATE TABLE IF NOT EXISTS ticks (run CHAR(20), at DOUBLE)")
    airflow.load("locked_kinds.py", "locked_cases.py", *(f"{dag_id}.py" for dag_id in EXAMPLES))

    def start(dag_id, lock=None, **params):
        lock = lock or uuid.uuid4().hex[:20]
        return airflow.trigger(dag_id, {"lock": lock, **params}, dag_run_id=lock)

    return start


def label(run, task_id, index):
    return f"{run.run_id}.{task_id}{index if index >= 0 else ''}"


def ticks(run, task_id, index):
    if task_id == "sql":
        return [at for (at,) in run.stack.server.sql("SELECT at FROM ticks WHERE run = %s ORDER BY at", [run.run_id])]
    path = run.stack.scratch / label(run, task_id, index)
    return list(map(float, path.read_text().split())) if path.exists() else []


def sleeping_statements(run):
    query = "SELECT ID FROM information_schema.PROCESSLIST WHERE INFO LIKE %s"
    return run.stack.server.sql(query, [f"DO SLEEP%{run.run_id}%"])


def test_tasks_of_every_kind_exclude_one_another_and_keep_their_ways(start, mysql, lock_name):
    with held(mysql, lock_name):
        run = start("locked_kinds", lock_name)
        for task_id, index in KINDS:
            state = run.wait_task(task_id, "running", "failed", map_index=index, timeout=240)
            assert state == "running", run.log(task_id, map_index=index)
            run.until(lambda t=task_id, i=index: "; waiting" in run.log(t, map_index=i))
        assert not any(ticks(run, *kind) for kind in KINDS)
    assert run.wait(240) == "success", run.describe()
    assert not overlaps((times[0], times[-1]) for times in (ticks(run, *kind) for kind in KINDS))
    assert [run.xcom(task_id) for task_id in ("bash", "virtualenv", "external", "mixin")] == ["done"] * 4
    assert (run.task("taken")["state"], run.task("passed_over")["state"]) == ("success", "skipped")
    for shown in (run.task("bash"), run.task("mapped", 0)):
        assert (shown["operator"], shown["rendered_fields"]["mysql_lock_name"]) == ("BashOperator", lock_name)


@pytest.fixture(scope="module")
def endless(start):
    run = start("locked_kinds", ticks=6000, apart=True)
    yield run
    run.mark_run("failed")


@pytest.mark.slow
def test_without_a_shared_lock_the_same_tasks_overlap(endless):
    def overlap():
        both = [ticks(endless, task_id, -1) for task_id in ("bash", "sensor")]
        return all(both) and overlaps((times[0], times[-1]) for times in both)

    assert endless.until(overlap, 240)


@pytest.mark.slow
@pytest.mark.parametrize(("task_id", "index"), KINDS)
def test_each_kind_stops_when_its_session_is_killed(endless, mysql, make_conn, task_id, index):
    run, name = endless, label(endless, task_id, index)
    run.until(lambda: sleeping_statements(run) if task_id == "sql" else ticks(run, task_id, index), 240)
    [(session,)] = mysql.sql("SELECT IS_USED_LOCK(%s)", [name])
    mysql.sql(f"KILL {session}")
    with MySqlLockHook(make_conn(mysql)) as hook, hook.lock(name, timeout=60):
        next_holder_began = time.time()
        assert run.wait_task(task_id, map_index=index) == "failed"
    assert "LockLostError" in run.log(task_id, map_index=index)
    if task_id == "sql":
        assert (sleeping_statements(run), ticks(run, task_id, index)) == ([], [])
    else:
        assert ticks(run, task_id, index)[-1] < next_holder_began


@pytest.mark.parametrize("deferrable", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_mapping_over_a_a_b_serialises_the_two_a_and_does_not_hold_up_b(start, airflow, deferrable):
    run = start(f"locked_customers_{deferrable}")
    assert run.wait_task("bill", map_index=2) == "success"
    run.until(lambda: any("; waiting" in run.log("bill", map_index=index) for index in (0, 1)))
    expected = ["deferred" if deferrable else "running", "running"]
    run.until(lambda: sorted(run.task("bill", index)["state"] for index in (0, 1)) == expected)
    (airflow.scratch / f"{run.run_id}.go").touch()
    run.wait()
    assert set(run.states().values()) == {"success"}
    assert not overlaps(run.xcom("bill", map_index=index) for index in (0, 1))


@pytest.fixture(scope="module")
def sql_run(start, mysql):
    mysql.sql("CREATE TABLE balances (id INT PRIMARY KEY, amount INT, owner TEXT)")
    mysql.sql("INSERT INTO balances VALUES (1, 10, 'acme')")
    run = start("locked_sql")
    assert run.wait() == "success", run.describe()
    return run


def test_a_sql_operator_runs_on_the_locks_session_only_if_it_names_that_connection(sql_run):
    for task_id, same_session in {"own": 1, "shouted": 1, "other": 0}.items():
        assert f"{same_session}/information_schema/hello" in str(sql_run.xcom(task_id))


def test_a_sql_operator_keeps_its_own_form_of_statement(sql_run, mysql):
    assert mysql.sql("SELECT amount, owner FROM balances") == [(20, "acme")]


@pytest.mark.slow
def test_dag_test_waits_deferred_and_passes_the_context_by_keyword(start, airflow, mysql, lock_name, tmp_path):
    script = f"from locked_cases import tested; print('ended', tested.test(run_conf={{'lock': {lock_name!r}}}).state)"
    airflow.pause("deferred_tested")  # Or the stack's schedulers would take part in the run.
    log = tmp_path / "log"
    with held(mysql, lock_name) as holder, log.open("w") as file:
        command = [sys.executable, "-u", "-c", script]
        with subprocess.Popen(command, env=airflow.env, cwd=airflow.home / "dags", stdout=file, stderr=file) as process:
            try:
                until(lambda: "Watching" in log.read_text() or process.poll() is not None, 120)
                holder.execute("DO RELEASE_ALL_LOCKS()")
                process.wait(120)
            finally:
                process.kill()
    assert "Watching" in log.read_text()
    assert "ended success" in log.read_text()


@pytest.fixture(scope="module")
def stayers(start, mysql):
    """A run of tasks that would defer or be rescheduled. The file sensor first has to wait for its lock."""
    lock = uuid.uuid4().hex[:20]
    with held(mysql, f"{lock}.file"):
        run = start("locked_stayers", lock)
        assert run.wait_task("file", "deferred", "failed", timeout=240) == "deferred", run.log("file")
    return run


@pytest.mark.parametrize(
    ("task_id", "index"), [("job", -1), ("starter", -1), ("mixin", -1), ("mapped", 0), ("file", -1)]
)
def test_an_operator_that_would_leave_its_worker_stays_and_keeps_its_lock(stayers, airflow, mysql, task_id, index):
    run, name = stayers, f"{stayers.run_id}.{task_id}"
    run.until(lambda: "It stays on its worker instead." in run.log(task_id, map_index=index), 240)
    assert run.task(task_id, index)["state"] == "running"
    assert owner(mysql, name)
    (airflow.scratch / f"{name}.go").touch()
    assert run.wait_task(task_id, map_index=index) == "success", run.log(task_id, map_index=index)
    assert run.log(task_id, map_index=index).count("Holding ") == 1
    if task_id in ("job", "starter"):
        assert run.xcom(task_id) == [name]


@pytest.fixture(scope="module")
def jobs(start):
    return start("locked_jobs")


@pytest.mark.slow
@pytest.mark.parametrize("task_id", ["lost", "marked"])
def test_a_remote_job_is_cancelled_before_the_next_holder_starts(jobs, airflow, mysql, make_conn, task_id):
    name = f"{jobs.run_id}.{task_id}"
    jobs.until((airflow.scratch / f"{name}.watched").exists, 240)
    if task_id == "lost":
        mysql.sql(f"KILL {owner(mysql, name)}")
    else:
        jobs.mark(task_id, "failed")
    with MySqlLockHook(make_conn(mysql)) as hook, hook.lock(name, timeout=60):
        next_holder_began = time.time()
    assert jobs.wait_task(task_id) == "failed"
    (cancelled,) = (airflow.scratch / f"{name}.cancelled").read_text().split()
    assert float(cancelled) < next_holder_began
    assert jobs.log(task_id).count(f"Cancelled the job under ['{name}']") == 1


@pytest.mark.needs_airflow34
def test_a_callable_that_asks_for_input_fails(start):
    run = start("locked_input")
    assert run.wait() == "failed"
    assert "asked to wait for input while it held a lock" in run.log("ask")


@pytest.mark.slow
def test_the_examples_run(start, airflow, mysql):
    with held(mysql, "reports.monthly"):
        runs = [airflow.trigger(dag_id) for dag_id in EXAMPLES]
        runs[-1].wait_task("report", "deferred")
    for run in runs:
        run.wait()
        assert set(run.states().values()) == {"success"}, run.describe()
