"""The Locks page in a real browser, in both themes, over real locks and generated task instances.

The page's own app serves it, with no Airflow around it. `test_observing.py` has what needs Airflow's frame and tasks.
"""

import re
import threading
import time
import uuid
from argparse import Namespace
from contextlib import ExitStack
from types import SimpleNamespace

import browsers
import pytest
import records
import uvicorn
import yaml
from playwright.sync_api import expect
from waiters import Line, Waiter

from airflow_provider_mysqllock._core.lock import waitlist
from airflow_provider_mysqllock._core.lock.claims import claims_for
from airflow_provider_mysqllock._core.lock.names import parse_names
from airflow_provider_mysqllock._monitor.commands.check import check
from airflow_provider_mysqllock._monitor.commands.locks import list_locks, show_lock
from airflow_provider_mysqllock._monitor.overview import gather
from airflow_provider_mysqllock.hooks import MySqlLockHook, internals
from devstack import HOST
from devstack.servers import free_port
from devstack.wait import until

engine, db = records.engine, records.db
chromium = browsers.chromium


class Scene:
    """Holders and waiters with real sessions, each with the record that its task would leave."""

    def __init__(self, db, conn_id, cleanup):
        self.db, self.conn_id, self._cleanup = db, conn_id, cleanup
        db.conn_id = conn_id

    def holder(self, name, dag_id="holder", max_holders=1, seconds=100, **more):
        hook = self._cleanup.enter_context(MySqlLockHook(self.conn_id))
        assert hook.acquire(name, max_holders=max_holders)
        self._running(
            hook, "holding", name, dag_id=dag_id, max_holders=max_holders, since=time.time() - seconds, **more
        )

    def waiter(self, name, place, dag_id=None, **more):
        """With no `dag_id` it is a script."""
        waiter = Waiter(self.conn_id, name, then=lambda: None)
        self._reach(name, place)
        if dag_id:
            self._running(waiter.hook, "waiting", name, dag_id=dag_id, **more)

    def deferred(self, names, place, dag_id, since=None, **more):
        """It takes this place in the line of the first of its names."""
        parsed, since = parse_names(names), since or time.time()
        waiter = waitlist.Waiter(claims_for(parsed, 1), dag_id, since, float("inf"))
        waitlist.join(internals(MySqlLockHook(self.conn_id)).endpoint(), waiter)
        self._cleanup.callback(waiter.woken.cancel)
        self._reach(parsed[0].text, place)
        self.db.task("deferred", "deferred", dag_id=dag_id, names=names, since=since, **more)

    def _reach(self, name, place):
        with Line(self.conn_id, name) as line:
            line.reaches(place)

    def _running(self, hook, told, name, **more):
        session, tag = internals(hook).open_session(), f"mysqllock:{uuid.uuid4().hex}"
        self._cleanup.enter_context(MySqlLockHook(self.conn_id)).acquire(tag)
        self.db.task("running", told, names=[name], sessions=[session.main_id, session.marker_id], tag=tag, **more)


@pytest.fixture
def scene(request, db, make_conn, monkeypatch):
    conn_id = make_conn(request.getfixturevalue(getattr(request, "param", "mysql")), user="nogrants")
    monkeypatch.setenv("AIRFLOW__MYSQLLOCK__CONN_IDS", conn_id)
    with ExitStack() as cleanup:
        yield Scene(db, conn_id, cleanup)


on_both = pytest.mark.parametrize("scene", ["mysql", "mariadb"], indirect=True)


def fill_a_line(scene, name):
    scene.holder(name)
    scene.waiter(name, 1, "first", reason="this run is a backfill")
    scene.deferred([name], 2, "second", since=time.time() - 50)
    scene.waiter(name, 3)
    scene.deferred([name], 4, "fourth")
    scene.db.task("up_for_reschedule", "rescheduled", dag_id="away", names=[name], since=1e9, reason="it is mapped")


@on_both
def test_waiters_have_the_places_that_the_server_gives_them(scene, lock_name):
    fill_a_line(scene, lock_name)
    (lock,) = gather([scene.conn_id]).locks
    places = [(one.task.dag_id, one.place) for one in lock.waiters]
    assert places == [("first", 1), ("second", 2), ("fourth", 4), ("away", None)]


def test_a_place_that_may_be_a_scripts_is_not_given_to_a_deferred_task(scene, lock_name):
    scene.holder(lock_name)
    scene.waiter(lock_name, 1)
    scene.deferred([lock_name], 2, "second")
    assert [one.place for one in gather([scene.conn_id]).locks[0].waiters] == [None]


@on_both
def test_the_api_and_the_cli_list_every_holder_of_a_shared_lock(scene, lock_name, capsys):
    for dag_id in ("one", "two"):
        scene.holder(lock_name, dag_id, max_holders=3)
    with MySqlLockHook(scene.conn_id) as script, script.lock(lock_name, max_holders=3):
        scene.waiter(lock_name, 1, "writer")
        script_id = internals(script).open_session().main_id
        (lock,) = gather([scene.conn_id]).locks
        assert [one.task.dag_id if one.task else one.connection_id for one in lock.holders] == ["one", "two", script_id]
        assert (lock.max_holders, lock.holder, len(lock.waiters)) == (3, lock.holders[0], 1)

        capsys.readouterr()
        list_locks(Namespace(conn_id=None, output="yaml"))
        listed = [(row["role"], row["max_holders"], row["place"]) for row in yaml.safe_load(capsys.readouterr().out)]
        assert listed == [*[("holder", "3", None)] * 3, ("waiter", "3", "1")]
        show_lock(Namespace(conn_id=None, output="table", name=lock_name))
        shown = capsys.readouterr().out
    assert "is shared by 3 holders." in shown
    assert shown.count("To end the holder safely") == 3


@pytest.mark.parametrize(
    ("scene", "said"),
    [("mysql", "for 30 s after it starts or becomes writable."), ("mariadb", "does not tell when it became writable")],
    indirect=["scene"],
)
def test_check_says_what_the_server_tells_of_a_failover(scene, said, monkeypatch, capsys):
    monkeypatch.setenv("AIRFLOW__MYSQLLOCK__FAILOVER_DELAY", "30")
    capsys.readouterr()
    check(Namespace(conn_ids=[], output="yaml"))
    (found,) = yaml.safe_load(capsys.readouterr().out)
    assert re.match(rf"It (started|became writable) \d+ .* ago\. .*{said}", found["failover"])


@pytest.fixture(scope="module")
def site():
    from airflow_provider_mysqllock._monitor import web

    rights = SimpleNamespace(
        is_authorized_dag=lambda details, **_: not details.id.startswith("secret"),
        is_authorized_connection=lambda **_: True,
    )
    server = uvicorn.Server(uvicorn.Config(web.app, host=HOST, port=free_port(), log_config=None, ws="none"))
    thread = threading.Thread(target=server.run, daemon=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(web.app.dependency_overrides, web.get_user, lambda: "someone")
        patch.setattr(web.access, "get_auth_manager", lambda: rights)
        thread.start()
        until(lambda: server.started, 120)
        yield f"http://{HOST}:{server.config.port}"
        server.should_exit = True
        thread.join()


@pytest.fixture(params=[pytest.param(theme, marks=pytest.mark.slow) for theme in ("light", "dark")])
def page(request, chromium, site, scene):
    with chromium.new_context(base_url=site, color_scheme=request.param, timezone_id="UTC") as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        expect(page.locator("html")).to_have_css("color-scheme", request.param)
        assert not errors


def a_day_of_billing(db, name="billing.daily"):
    db.past("holding", 20 * 3600, 18 * 3600, dag_id="refresh", run_id="ran", names=[name], waited=3600)
    db.past("holding", 12 * 3600, 6 * 3600, dag_id="backfill", run_id="lost", names=[name], lost=True)
    for hours in (11, 9, 7):
        db.past("skipped", hours * 3600, dag_id="refresh", run_id=f"skip{hours}", names=[name])


def lane(page, task):
    return page.locator(".lock .lane").filter(has_text=task)


def share_of_the_span(element, plot):
    """Where it begins and ends, from 0 to 1."""
    box, whole = element.bounding_box(), plot.bounding_box()
    return pytest.approx([(at - whole["x"]) / whole["width"] for at in (box["x"], box["x"] + box["width"])], abs=0.01)


def test_the_timeline_draws_holds_waits_skips_and_losses_where_they_happened(page, db):
    a_day_of_billing(db)
    db.past("holding", 4 * 3600, 3 * 3600, dag_id="secret", names=["billing.daily"])
    page.goto("/?hours=24")
    refresh = lane(page, "refresh.work")
    expect(refresh.locator(".verdict")).to_have_text(re.compile("3 runs skipped in a row ?Last ran 18 h ago"))
    plot = refresh.locator(".plot")
    assert share_of_the_span(refresh.locator(".wait"), plot) == [3 / 24, 4 / 24]
    assert share_of_the_span(refresh.locator(".hold"), plot) == [4 / 24, 6 / 24]
    assert share_of_the_span(refresh.locator(".mark.skipped").last, plot) == [17 / 24, 17 / 24]
    expect(lane(page, "backfill.work").locator(".mark.lost")).to_be_visible()
    expect(lane(page, "may not read").locator(".event:not([href])")).to_have_count(1)
    assert "secret" not in page.content()

    # The keyboard reaches every event and its times.
    page.locator("#later").focus()
    for key in ("Tab", "Tab", "ArrowLeft", "ArrowLeft", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator("#tip")).to_have_text(re.compile("refresh.work.*ran.*Waited 1 h 0 min from .*Held 2 h 0 min"))
    expect(page.locator(":focus")).to_have_attribute("href", "/dags/refresh/runs/ran/tasks/work?try_number=1")
    refresh.locator(".mark.skipped").first.hover()
    expect(page.locator("#tip")).to_contain_text("skip11")


def test_the_user_picks_the_span_and_the_address_keeps_it(page, db):
    a_day_of_billing(db)
    page.goto("/")
    expect(page.locator(".event")).to_have_count(5)
    page.get_by_label("Span").select_option("1 hour")
    expect(page.locator("#timeline")).to_contain_text("No task asked for a lock")
    page.goto("/?hours=5")
    expect(page.locator("#timeline")).to_contain_text("No task asked for a lock")
    page.get_by_label("Earlier").click()
    expect(page.locator(".event")).to_have_count(3)
    page.reload()
    expect(page.locator(".event")).to_have_count(3)
    expect(lane(page, "refresh.work")).to_contain_text("Did not run in this span")


def test_every_holder_shows_and_each_waiter_with_its_place_and_reason(page, scene, lock_name):
    fill_a_line(scene, lock_name)
    for dag_id in ("one", "two"):
        scene.holder(f"{lock_name}.shared", dag_id, max_holders=3)
    page.goto("/")
    shared, line = (page.locator("#live tbody").filter(has_text=text) for text in ("2 of 3 holders", "first.work"))
    expect(shared.get_by_role("link")).to_have_text(["one.work", "two.work"])
    expect(line.locator(".badge")).to_have_text(["holding", "waiting", "deferred", "deferred", "rescheduled"])
    expect(line.locator(".remark")).to_have_text(
        [
            "1st in line · waits, since this run is a backfill",
            "2nd in line · waits as long as its lock_timeout allows",
            "4th in line · waits as long as its lock_timeout allows",
            "Joins the line when it is back · waits, since it is mapped",
        ]
    )


def test_a_free_lock_says_what_keeps_its_waiter_from_it(page, scene, lock_name, monkeypatch):
    free, busy = (name.text for name in parse_names([f"{lock_name}.a", f"{lock_name}.b"]))
    scene.holder(busy)
    scene.deferred([free, busy], 1, "both")
    scene.db.dag("paused", paused=True)
    scene.db.task("scheduled", "deferred", dag_id="paused", names=[f"{lock_name}.c"])
    page.goto("/")
    locks = page.locator("#live tbody").filter(has=page.locator("th", has_text="Free"))
    expect(locks.locator(".obstacle")).to_have_text(
        [f"Also needs {busy}, which someone else holds", "Its DAG is paused, so it cannot take the lock"]
    )
    expect(page.locator("#notices")).to_be_empty()
    monkeypatch.setenv("AIRFLOW__MYSQLLOCK__FAILOVER_DELAY", "86400")
    expect(page.locator("#notices")).to_contain_text("has only just started or become writable. No work starts until")


def test_a_filter_that_matches_nothing_still_counts_the_locks(page, scene, lock_name):
    for number in range(3):
        scene.holder(f"{lock_name}.{number}")
    page.goto("/")
    expect(page.locator("#timeline .name")).to_have_count(3)
    page.get_by_role("searchbox").fill("nothing like it")
    expect(page.locator("#summary")).to_have_text("0 of 3 locks held · 0 waiters")
    expect(page.locator("#timeline")).to_contain_text("No lock matches the filter")
    page.get_by_role("searchbox").fill(f" {lock_name.upper()}.1")
    expect(page.locator(".name")).to_have_text([f"{lock_name}.1"] * 2)


def test_the_focus_stays_on_a_link_when_another_lock_appears(page, scene, lock_name):
    scene.holder(lock_name)
    page.goto("/")
    link = page.locator("#live").get_by_role("link", name="holder.work")
    link.focus()
    scene.holder(f"{lock_name}.older", "older", seconds=1000)
    expect(page.locator("#live a")).to_have_text(["older.work", "holder.work"])
    expect(link).to_be_focused()


def test_a_narrow_window_has_holder_and_duration_in_view_and_breaks_no_word(page, scene, lock_name):
    name = f"warehouse.customer_invoices.reconciliation.{lock_name}"
    scene.holder(name, "monthly_reconciliation_of_customer_invoices", run_id="manual__2026-04-01T09:00:00.123456+00:00")
    a_day_of_billing(scene.db)
    page.goto("/")
    expect(page.locator(".event")).to_have_count(6)
    broken_words = """() => [...document.querySelectorAll(".name span, .who a span, .label span")]
        .flatMap((span) => [...span.childNodes])
        .filter((node) => node.data)
        .filter((node) => {
            const range = new Range();
            range.selectNode(node);
            return range.getClientRects().length > 1;
        })
        .map((node) => node.data)"""
    for window in (390, 560, 720):
        width = window - 64  # Airflow's navigation has the rest.
        page.set_viewport_size({"width": width, "height": 800})
        for selector in ("#live a", "#live time"):
            expect(page.locator(selector)).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(broken_words) == []


def test_a_narrowed_page_names_its_run_and_lock_and_a_wrong_address_says_so(page, db):
    a_day_of_billing(db)
    db.past("holding", 60, 50, dag_id="unrelated")
    banner = page.locator("#focus > span")
    for query, said in {
        "dag_id=refresh&run_id=ran&task_id=work": "Only billing.daily, for refresh.work in run ran.",
        "dag_id=refresh": "Only billing.daily, for refresh.",
    }.items():
        page.goto(f"/?{query}")
        expect(banner).to_have_text(said)
        expect(page.locator("#timeline .name")).to_have_text(["billing.daily"])
    page.goto("/?dag_id=unknown")
    expect(banner).to_have_text("unknown has not asked for a lock lately.")
    for query, said in {"hours=soon": "hours: Input should be", "run_id=ran": "give its dag_id too"}.items():
        page.goto(f"/?{query}")
        expect(page.get_by_role("alert")).to_contain_text(said)
    expect(page.locator("#summary")).to_be_empty()
    page.get_by_role("button", name="Show all locks").click()
    expect(page.locator("#timeline .name")).to_have_count(2)
