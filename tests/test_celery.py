"""The main outcomes, faults, groups and the page with metadata in Postgres, and tasks on a Celery worker."""

import browsers
import pytest
import test_group_clearing as clearing
import test_task_faults as faults
import test_task_outcomes as outcomes
from group_scenes import Case
from playwright.sync_api import expect
from scenes import Scene, side_by_side

from devstack import ROOT, browser
from devstack.celery_stack import CeleryStack

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
chromium = browsers.chromium


@pytest.fixture(scope="module")
def airflow(mysql, needs):
    """This takes the place of the shared Airflow."""
    needs("postgres", "redis-server")
    connections = {"mysql": mysql.connection_json()}
    config = {"mysqllock.conn_ids": "mysql"}
    with CeleryStack(mysql, [ROOT / "tests" / "dags"], connections=connections, config=config) as stack:
        stack.load("lock_outcomes.py", "group_cases.py", "group_kinds.py")
        yield stack


played, test = side_by_side(
    [
        (case, "mysql")
        for case in (
            outcomes.six_competing_runs_of_two_dags_never_overlap,
            outcomes.busy_skips_the_task_and_what_follows_and_notes_the_run,
            outcomes.null_or_an_error_fails_the_run_without_calling_the_callable,
            outcomes.mapped_siblings_wait_instead_of_skipping,
            faults.a_killed_session_fails_the_task_before_the_next_task_starts,
            faults.a_task_marked_failed_stops_before_the_lock_is_released,
            faults.after_sigkill_orphans_die_before_the_lock_is_free,
        )
    ]
)


def test_a_groups_cleared_members_go_on_under_one_hold(airflow, mysql):
    case = Case(airflow, mysql)
    clearing.goes_on_from_the_failed_member(case, "group_resumes", clearing.with_downstream, running=False)


def test_a_group_waits_in_the_triggerer(airflow, mysql):
    case = Case(airflow, mysql)
    with case.foreign_holder():
        run = case.start("group_defers")
        run.wait_task("g.lock_hold", "deferred")
    case.ends(run, "success", a="success", b="success", after="success")
    case.one_hold(run)


def test_the_page_shows_a_holder_a_waiter_a_skip_and_the_timeline(airflow, mysql, chromium):
    scene = Scene(airflow, mysql)
    holder = scene.holder("lock_waits", seconds=300)
    waiter = scene.waiter("lock_waits_too")
    assert scene.trigger("lock_skips", "late").wait() == "success"

    page = browser.log_in(chromium, airflow, "admin")
    page.get_by_role("link", name="Locks").click()
    frame = page.frame_locator("iframe[title=Locks]")
    frame.get_by_role("searchbox").fill(scene.lock)
    expect(frame.locator("#live .badge")).to_have_text(["holding", "waiting"])
    expect(frame.locator("#skips")).to_contain_text("lock_skips.work")
    expect(frame.locator("#timeline")).to_contain_text("lock_waits")

    (scene.folder / "old.finish").touch()
    assert (holder.wait(), waiter.wait()) == ("success", "success")
