"""Groups of every shape. Release 0.1 can read this file too."""

from contextlib import suppress
from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.python import PythonSensor
from airflow.providers.standard.triggers.file import FileTrigger
from airflow.sdk import DAG, BaseOperator, TaskGroup, task, task_group
from airflow.triggers.base import StartTriggerArgs
from group_steps import LOCK, RETRY, SCRATCH, conf, go_file, group, record, step, work

from airflow_provider_mysqllock.hooks import MySqlLockHook
from airflow_provider_mysqllock.operators import locked


class Defer(BaseOperator):
    def execute(self, context):
        record("start")
        self.defer(trigger=FileTrigger(str(go_file("defer")), poke_interval=0.5), method_name="resume")

    def resume(self, context, event):
        record("end")

    def on_kill(self):
        with suppress(Exception):
            record("on_kill")


class StartInTriggerer(BaseOperator):
    template_fields = ("filepath",)
    filepath = f"{SCRATCH}/{{{{ dag_run.conf.lock }}}}.defer"
    start_from_trigger = True
    start_trigger_args = StartTriggerArgs(
        trigger_cls="airflow.providers.standard.triggers.file.FileTrigger",
        trigger_kwargs={"filepath": "", "poke_interval": 0.5},
        next_method="resume",
    )

    def resume(self, context, event):
        record("end")


def poke():
    record("poke")
    return go_file("poke").exists()


for dag_id, options in {
    "group_skips": {"on_busy": "skip"},
    "group_waits": {"lock_timeout": None},
    "group_defers": {"lock_timeout": None, "deferrable": True},
    "group_fails": {"on_busy": "fail", "default_args": RETRY},
}.items():
    with DAG(dag_id):
        with group(**options) as g:
            step("a") >> step("b")
        g >> EmptyOperator(task_id="after")
        g >> EmptyOperator(task_id="regardless", trigger_rule="all_done")

with DAG("group_single"):
    locked(step("single"), **LOCK, lock_timeout=None)

with DAG("group_any_rule"), group(on_busy="skip"):
    step("a") >> [step("cleanup", trigger_rule="all_done"), EmptyOperator(task_id="join", trigger_rule="none_failed")]
    step("eager", trigger_rule="always")

with DAG("group_shapes"), group():

    @task.branch
    def pick():
        return "g.picked"

    @task_group
    def per_item(item):
        task(work, task_id="in_mapped_group")(item)

    with TaskGroup("plain"):
        step("nested")
    with group("same"):
        step("in_same")
    with group("other", lock_name="{{ dag_run.conf.lock }}.other"):
        step("in_other")
    task(work, task_id="mapped").expand(item=task(lambda: [1, 2], task_id="items")())
    per_item.expand(item=[1])
    pick() >> [step("picked"), step("not_picked")] >> step("join", trigger_rule="none_failed_min_one_success")
    step("retried", **RETRY)
    step("skipped")

with DAG("group_loop"), group():

    @task_group
    def body():
        step("a")

    if hasattr(body, "loop"):  # From Airflow 3.4.
        body.loop(max_iterations=2)

with DAG("group_own_name"), group():
    locked(step("a"), **LOCK)
    task.mysql_lock(work, task_id="b", **LOCK)()

with DAG("group_leaves"), group():
    Defer(task_id="defer")
    PythonSensor(task_id="poke", python_callable=poke, mode="reschedule", poke_interval=10)
    StartInTriggerer(task_id="from_trigger")

with DAG("group_deferring"), group():
    Defer(task_id="defer")

with DAG("group_parallel"):
    with group() as g:
        step("a") >> step("b")
        step("c")
    g >> EmptyOperator(task_id="on_failure", trigger_rule="one_failed")
    g >> EmptyOperator(task_id="after")

for dag_id in ("group_resumes", "group_resumes_1", "group_resumes_2"):
    with DAG(dag_id):
        with group() as g:
            step("truncate") >> step("load") >> step("publish")
        g >> EmptyOperator(task_id="announce")
        step("beside")

with DAG("group_nested"), group(), group("inner", lock_name="{{ dag_run.conf.lock }}.inner"):
    step("a") >> step("b")

with DAG("group_after_setup"):
    with group(on_busy="skip") as g:
        step("a")
    EmptyOperator(task_id="create").as_setup() >> g

with DAG("group_outside"):
    with group(on_busy="skip"):
        b = step("b")
        step("a") >> b
    step("outside") >> b

with DAG("group_after"):
    with group(on_busy="fail") as g:
        step("a") >> step("b")
    step("outside") >> g

with DAG("group_branch"):
    with group(on_busy="fail"):
        a, b = step("a"), step("b")
    prepare = EmptyOperator(task_id="prepare")
    task.branch(lambda: conf()["pick"], task_id="pick")() >> [a, prepare]
    prepare >> b

with DAG("group_short_circuit"):
    with group():
        b = step("b")
        step("a") >> b
    step("outside") >> task.short_circuit(lambda: False, task_id="check")() >> b

with DAG("group_handled"):
    with group() as g:
        step("a")
    step("outside") >> g >> EmptyOperator(task_id="handler", trigger_rule="all_done")

with DAG("group_past", default_args={"depends_on_past": True}):
    with group(lock_timeout=None, max_idle=60) as g:
        step("a")
    step("outside", depends_on_past=False) >> g

with DAG("group_siblings", max_active_tasks=2):
    for name in "ab":
        with group(f"g_{name}", lock_name=f"{{{{ dag_run.conf.lock }}}}.{name}", max_idle=60):
            step(name)

with DAG("group_retries", default_args=RETRY), group():
    step("a") >> step("b")

with DAG("group_named_by_task"), group(lock_name=task(lambda: [conf()["lock"]], task_id="name")()):
    step("a")

with DAG("group_named_by_mapped_task"):
    names = task(lambda item: conf()["lock"] + item, task_id="name").expand(item=["", ".other"])
    with group(lock_name=names):
        step("a")

with DAG("group_dies", default_args=RETRY), group():
    step("a", retries=0) >> step("later", trigger_rule="all_done")
    Defer(task_id="defer")

with DAG("group_times_out", dagrun_timeout=timedelta(hours=1)), group():
    step("a") >> step("b")

with DAG("group_teardown"), group():
    create = step("create")
    create >> step("a") >> step("drop", **RETRY).as_teardown(setups=create)

with DAG("group_teardown_stalled", default_args={"retries": 1, "retry_delay": timedelta(hours=1)}), group():
    create = step("create")
    create >> step("a", retries=0) >> step("drop").as_teardown(setups=create)

with (
    DAG("group_teardown_nested", default_args=RETRY),
    group("outer", lock_name="{{ dag_run.conf.lock }}.outer"),
    group(prefix_group_id=False),
):
    create = step("create")
    create >> step("a", retries=0) >> step("drop").as_teardown(setups=create)

with DAG("group_teardown_defers"), group():
    create = step("create")
    create >> step("a") >> Defer(task_id="drop", **RETRY).as_teardown(setups=create)

with DAG("group_pool", default_args={"pool": "group_one_slot"}), group():
    step("a")

with DAG("group_starved"), group(max_idle=5):
    step("a", pool="group_no_slot")

with DAG("group_paused"), group(max_idle=30):
    step("a", retries=1, retry_delay=timedelta(seconds=1)) >> step("b")

with DAG("group_wide"), group():
    task(work, task_id="mapped").expand(item=task(lambda: list(range(conf()["width"])), task_id="items")())

with DAG("group_tested") as tested:
    with group(deferrable=True) as g:
        step("a") >> Defer(task_id="defer") >> task(work, task_id="mapped").expand(item=[1, 2])
        step("eager", trigger_rule="always")
    g >> locked(step("after"), **LOCK)

with DAG("group_task_tested"), group(lock_name="{{ params.lock }}"):

    @task(task_id="a", params={"lock": "unset"})
    def report(params):
        print("In use:", MySqlLockHook("mysql").get_first("SELECT IS_USED_LOCK(%s) > 0", [params["lock"]])[0])

    report() >> step("b")
