"""What each answer of GET_LOCK does to a task and its run, under two real schedulers."""

import pytest
from holders import is_waited_for
from scenes import side_by_side


def take(client, name):
    with client.cursor() as cursor:
        cursor.execute("SELECT GET_LOCK(%s, 30)", [name])
        assert cursor.fetchone() == (1,)


def six_competing_runs_of_two_dags_never_overlap(scene):
    runs = [scene.trigger(("lock_waits", "lock_waits_too")[n % 2], n, seconds=0.7) for n in range(6)]

    assert [run.wait(240) for run in runs] == ["success"] * 6
    assert [run.xcom("work") for run in runs] == ["worked"] * 6
    scene.assert_no_overlap(6)


def busy_skips_the_task_and_what_follows_and_notes_the_run(scene):
    holder = scene.holder("lock_skips")
    with scene.server.connect() as client, client.cursor() as cursor:
        cursor.execute("SELECT GET_LOCK(%s, 0)", [scene.lock])
        assert cursor.fetchone() == (0,)
    skipped = scene.trigger("lock_skips", "new", note="Started by hand.")

    assert skipped.wait() == "success"
    assert skipped.states() == {"work": "skipped", "after": "skipped"}
    assert not scene.ticks("new")
    assert f"Lock '{scene.lock}' is held by " in skipped.log("work")
    assert skipped.note.startswith("Started by hand.\n\nSkipped")
    assert scene.lock in skipped.note
    (scene.folder / "old.finish").touch()
    assert holder.wait() == "success"
    assert holder.states() == {"work": "success", "after": "success"}


def a_plain_client_keeps_tasks_out_and_each_try_fails_as_on_busy_asks(scene):
    with scene.server.connect() as client:
        take(client, scene.lock)
        failing, skipping = scene.trigger("lock_fails", "new"), scene.trigger("lock_skips", "new")

        assert failing.wait() == "failed"
        assert "failing, as on_busy asks" in failing.log("work", 1)
        assert "failing, as on_busy asks" in failing.log("work", 2)
        assert skipping.wait_task("work") == "skipped"
    assert not scene.ticks("new")


def null_or_an_error_fails_the_run_without_calling_the_callable(scene):
    with scene.server.connect() as client:
        take(client, scene.lock)
        run = scene.waiter("lock_waits_too")
        scene.server.sql(f"KILL QUERY {run.until(lambda: is_waited_for(scene.server, scene.lock))[0]}")

        assert run.wait() == "failed"
    assert ("GET_LOCK gave NULL" if scene.server.flavor == "mariadb" else "1317") in run.log("work")
    assert not scene.ticks("new")


def a_retry_waits_instead_of_skipping(scene):
    run = scene.holder("lock_retries", seconds=0.5, fail_first=True)
    with scene.server.connect() as client:
        take(client, scene.lock)
        run.until(lambda: is_waited_for(scene.server, scene.lock), what="the retry to wait")

    assert run.wait() == "success"
    assert run.task("work")["try_number"] == 2
    scene.assert_no_overlap(2)


def a_failure_that_a_retry_policy_reschedules_waits_instead_of_skipping(scene):
    run = scene.holder("lock_reschedules", seconds=0.5, fail_first=True)
    with scene.server.connect() as client:
        take(client, scene.lock)
        run.until(lambda: is_waited_for(scene.server, scene.lock) or run.state == "success")

    assert run.wait() == "success"
    assert (run.task("work")["state"], run.task("work")["try_number"]) == ("success", 1)


def mapped_siblings_wait_instead_of_skipping(scene):
    run = scene.holder("lock_siblings")
    run.until(
        lambda: sorted(map(str, run.states().values())) == ["running", "running", "up_for_reschedule"], what="the waits"
    )
    stranger = scene.trigger("lock_skips", "new")
    assert stranger.wait_task("work") == "skipped"
    (scene.folder / "old.finish").touch()

    assert run.wait() == "success"
    assert list(run.states().values()) == ["success"] * 3


def the_decorator_does_all_that_task_does(scene):
    run = scene.trigger("lock_features", "any")
    run.wait()

    assert run.xcom("describe") == {"label": "task describe", "names": ["7", scene.lock], "ours": 1, "force": True}
    assert run.xcom("describe", "label") == "task describe"
    assert [run.xcom("per_customer", map_index=n) for n in (0, 1)] == [f"{scene.lock}.a", f"{scene.lock}.b"]
    assert run.task("finds_another_busy")["state"] == "failed"


def a_missing_connection_fails_and_never_skips(scene):
    run = scene.trigger("lock_skips", "new", conn="nowhere")

    assert run.wait() == "failed"
    assert "nowhere" in run.log("work")


BOTH = [
    busy_skips_the_task_and_what_follows_and_notes_the_run,
    null_or_an_error_fails_the_run_without_calling_the_callable,
    mapped_siblings_wait_instead_of_skipping,
]
ONE = [
    six_competing_runs_of_two_dags_never_overlap,
    a_plain_client_keeps_tasks_out_and_each_try_fails_as_on_busy_asks,
    a_retry_waits_instead_of_skipping,
    the_decorator_does_all_that_task_does,
    a_missing_connection_fails_and_never_skips,
]
CASES = [
    *((case, "mysql") for case in ONE + BOTH),
    *((case, "mariadb") for case in BOTH),
    pytest.param(
        a_failure_that_a_retry_policy_reschedules_waits_instead_of_skipping, "mysql", marks=pytest.mark.needs_airflow34
    ),
]
played, test = side_by_side(CASES)
