"""One busy moment under a real Airflow, as the page, its API, the CLI, logs, notes and metrics show it.

The accounts have no grants. The tests at the end of the file change the scene.
"""

import json
import re
import socket
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import browsers
import httpx
import pytest
import yaml
from playwright.sync_api import expect

from devstack import HOST, ROOT, browser
from devstack.airflow import AirflowStack
from devstack.network import FaultyNetwork
from devstack.runs import checked
from devstack.servers import free_port
from devstack.wait import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

IMG = "<img src=x onerror=alert(1)>"
LINK = "[x](y)"
NAMES = {"mysql": IMG, "mariadb": LINK}
on_both = pytest.mark.parametrize("conn", NAMES)
chromium = browsers.chromium


@pytest.fixture(scope="module")
def statsd():
    listener = SimpleNamespace(lines=[])
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind((HOST, 0))
        listener.port = udp.getsockname()[1]

        def listen():
            while packet := udp.recv(65536):
                listener.lines += [line for line in packet.decode().splitlines() if ".mysqllock." in line]

        thread = threading.Thread(target=listen, daemon=True)
        thread.start()
        yield listener
        udp.sendto(b"", udp.getsockname())
        thread.join()


@pytest.fixture(scope="module")
def flaky(mariadb):
    with FaultyNetwork(mariadb) as network:
        yield network


@pytest.fixture(scope="module")
def no_log_server():
    """A port of ours that refuses connections."""
    with socket.socket() as reserved:
        reserved.bind((HOST, 0))
        yield reserved.getsockname()[1]


@pytest.fixture(scope="module")
def stack(mysql, mariadb, flaky, statsd, no_log_server):
    with AirflowStack(
        mysql,
        [ROOT / "tests" / "dags"],
        connections={
            "mysql": mysql.connection_json("nogrants"),
            "flaky": mariadb.connection_json("nogrants", port=flaky.port),
            "unlisted": mariadb.connection_json("app"),
            "granted": mysql.connection_json("admin"),
            "closed": mysql.connection_json(port=free_port()),
        },
        schedulers=1,
        parallelism=16,
        config={
            "mysqllock.conn_ids": " mysql, mariadb,flaky,",
            "core.auth_manager": "observed_auth.SecretsForAdmins",
            "core.hostname_callable": "observed_host.loopback",
            "logging.worker_log_server_port": no_log_server,
            "logging.trigger_log_server_port": no_log_server,
            "logging.triggerer_log_server_port": no_log_server,  # As Airflow 3.2 reads it.
            "metrics.statsd_on": True,
            "metrics.statsd_host": HOST,
            "metrics.statsd_port": statsd.port,
            "metrics.statsd_influxdb_enabled": True,  # For the tags.
        },
        env={"PYTHONPATH": str(ROOT / "tests" / "dags")},
        users={"viewer": "viewer"},
    ) as stack:
        # This one lives in the metadata database.
        fields = json.loads(mariadb.connection_json("nogrants")) | {"connection_id": "mariadb", "extra": None}
        checked(stack.api.post("/api/v2/connections", json=fields))
        stack.load("observed.py")
        yield stack


def overview(client, **params):
    return checked(client.get("/mysqllock/api/locks", params=params))


def lock_named(client, name):
    return next((lock for lock in overview(client)["locks"] if lock["name"] == name), None)


def events(stack, run):
    timelines = checked(stack.api.get("/mysqllock/api/history"))["timelines"]
    found = (event for timeline in timelines for lane in timeline["lanes"] for event in lane["events"])
    return [event for event in found if event["task"]["run_id"] == run.run_id]


def start(stack, dag_id, conn, lock, run_id=None, **fields):
    return stack.trigger(dag_id, {"lock": lock, "conn": conn}, dag_run_id=run_id or f"{dag_id}.{conn}", **fields)


def finish(run):
    (run.stack.scratch / f"{run.run_id}.done").touch()
    return run.wait(300)


@pytest.fixture(scope="module")
def scene(stack, mysql):
    assert overview(stack.api)["locks"] == []
    holders = {conn: start(stack, "observed_holder", conn, name) for conn, name in NAMES.items()}
    secret = start(stack, "secret_holder", "mysql", "shared.with.secret")
    start(stack, "secret_holder", "mariadb", "secret.customer")
    unlisted = start(stack, "observed_holder", "unlisted", "elsewhere")
    broken = start(stack, "observed_holder", "closed", "unreachable")
    secret.until(
        lambda: sum(bool((lock["holder"] or {}).get("since")) for lock in overview(stack.api)["locks"]) == 4, 300
    )
    with mysql.connect(user="nogrants") as foreign:
        foreign.query("DO GET_LOCK('cron.job', 0), GET_LOCK('Only.Foreign', 0)")
        waiters = {conn: start(stack, "observed_waiter", conn, name) for conn, name in NAMES.items()}
        secret.until(lambda: lock_named(stack.api, IMG)["waiters"], 300)
        deferred = start(stack, "observed_deferred", "mysql", IMG)
        skippers = {conn: start(stack, "observed_skipper", conn, name, note="Mine.") for conn, name in NAMES.items()}
        skippers["secret"] = start(stack, "observed_holder", "mysql", "shared.with.secret", "behind_secret")
        skippers["foreign"] = start(stack, "observed_holder", "mysql", "cron.job", "behind_foreign")
        group = start(stack, "observed_skipped_group", "mysql", "cron.job")
        quick = start(stack, "observed_quick", "mysql", "quick")
        for run in (*skippers.values(), broken, group, quick):
            run.wait(300)
        deferred.wait_task("work", "deferred", timeout=300)
        unlisted.until(lambda: overview(stack.api)["unlisted"])
        deferred.until(lambda: sum(len(lock["waiters"]) for lock in overview(stack.api)["locks"]) == 3, 300)
        yield SimpleNamespace(
            holders=holders,
            waiters=waiters,
            deferred=deferred,
            skippers=skippers,
            foreign=foreign,
            group=group,
            quick=quick,
        )


@pytest.fixture(scope="module")
def page(chromium, stack, scene):
    return browser.log_in(chromium, stack, "admin", timezone_id="UTC")


@pytest.fixture(params=["dark", "light"])
def theme(request, page):
    page.evaluate("theme => localStorage.setItem('theme', theme)", request.param)
    return request.param


def locks_frame(page):
    return page.frame_locator("iframe[title=Locks]")


def rows(page, section, name):
    return locks_frame(page).locator(f"#{section} tbody").filter(has_text=name)


def click_locks(page, run, task_id):
    """Follow a task's link, and return the tab that shows the page."""
    page.goto(f"/dags/{run.dag_id}/runs/{run.run_id}/tasks/{task_id}/details")
    page.locator(f"a[href*='task_id={task_id}']", has_text="Locks").click()

    def opened():  # Airflow 3.2 opens a tab, and 3.4 does not.
        page.wait_for_timeout(50)  # Playwright learns of tabs only during its own calls.
        return next((tab for tab in page.context.pages if "/plugin/locks" in tab.url), None)

    return until(opened, 90)


def expect_log_of(page, run):
    expect(page).to_have_url(re.compile(re.escape(f"/dags/{run.dag_id}/runs/{run.run_id}/tasks/work")))
    expect(page.locator("iframe[title=Locks]")).to_have_count(0)
    expect(page.get_by_role("link", name="Logs")).to_be_visible()


@on_both
def test_the_api_has_the_holder_that_the_server_has_and_its_waiters(request, stack, scene, conn):
    lock = lock_named(stack.api, NAMES[conn])
    holder = lock["holder"]
    assert request.getfixturevalue(conn).sql("SELECT IS_USED_LOCK(%s)", [NAMES[conn]]) == [(holder["connection_id"],)]
    assert holder["task"] == {
        "dag_id": "observed_holder",
        "task_id": "work",
        "run_id": scene.holders[conn].run_id,
        "map_index": -1,
        "try_number": 1,
    }
    expected = [(scene.waiters[conn].run_id, False, 1), *[(scene.deferred.run_id, True, 2)] * (conn == "mysql")]
    assert [(one["task"]["run_id"], one["deferred"], one["place"]) for one in lock["waiters"]] == expected
    assert all(waiter["since"] > holder["since"] for waiter in lock["waiters"])


def test_a_waiters_log_and_a_skips_reason_name_the_holder(stack, scene):
    holders = {
        "mysql": rf"observed_holder\.work \(run observed_holder\.mysql, try 1, {re.escape(socket.gethostname())}",
        "mariadb": rf"MySQL connection {lock_named(stack.api, LINK)['holder']['connection_id']} \(nogrants@\S+",
    }
    for conn, holder in holders.items():
        said = rf"Lock '{re.escape(NAMES[conn])}' is held by {holder}, for \d+ (s|min)\)"
        assert re.search(said + "; waiting", scene.waiters[conn].log("work"))
        assert re.search(said + "; skipping", scene.skippers[conn].log("work"))


@on_both
def test_the_note_keeps_what_was_there_and_gains_each_skip_as_text(page, scene, conn):
    run = scene.skippers[conn]
    first, *lines = run.note.split("\n\n")
    assert first == "Mine."
    when = r"at \d{4}-\d\d-\d\d [\d:]{8} UTC"
    foreign = rf"Skipped `work` {when}: lock `cron.job` was held by \[MySQL connection {scene.foreign.thread_id()}\]"
    assert re.match(foreign, scene.skippers["foreign"].note)
    assert [re.sub(when, "then", line).split(" was held by ")[0] for line in lines] == [
        f"Skipped `{task}` then: lock `{NAMES[conn]}`" for task in ("sibling", "work")
    ]
    page.goto(f"/dags/{run.dag_id}/runs/{run.run_id}")
    page.get_by_role("button", name=re.compile("^(Note|Edit note)$")).first.click()
    expect(page.locator("code").filter(has_text=NAMES[conn]).first).to_be_attached()
    expect(page.locator("img[src=x], a[href=y]")).to_have_count(0)

    # Stock MariaDB does not tell a task who the holder is, so there the link leads to the page, which knows.
    page.goto(page.locator("p", has_text="was held by").locator("a").first.get_attribute("href"))
    if conn == "mariadb":
        rows(page, "skips", LINK).get_by_role("link", name="observed_holder.work").first.click()
    expect_log_of(page, scene.holders[conn])


def test_the_page_shows_holders_and_waiters_as_text_and_leads_to_their_logs(page, stack, scene):
    requests, dialogs = [], []
    page.on("request", lambda request: request.frame.parent_frame and requests.append(request.url))
    page.on("dialog", lambda dialog: dialogs.append(dialog.message) or dialog.dismiss())
    page.goto("/")
    page.get_by_role("link", name="Locks").click()
    expect(rows(page, "live", IMG).locator(".name")).to_have_text(IMG)
    expect(rows(page, "live", LINK).locator(".badge")).to_have_text(["holding", "waiting"])
    assert sorted(rows(page, "live", IMG).locator(".badge").all_inner_texts()) == ["deferred", "holding", "waiting"]
    held, waited = (bar.bounding_box()["width"] for bar in rows(page, "live", LINK).locator(".bar").all())
    assert held > waited
    expect(locks_frame(page).locator("img, a[href=y]")).to_have_count(0)
    expect(locks_frame(page).locator("#notices")).to_contain_text("observed_holder lock on unlisted")

    for role, run in {"holding": scene.holders["mysql"], "deferred": scene.deferred}.items():
        rows(page, "live", IMG).locator(f".{role} a").click()
        expect_log_of(page, run)
        page.go_back()
    assert not dialogs
    assert {urlsplit(url).netloc for url in requests} == {urlsplit(stack.url).netloc}


@on_both
@pytest.mark.parametrize("kind", ["waiters", "skippers"])
def test_two_clicks_lead_from_a_stuck_or_skipped_task_to_the_holders_log(page, scene, conn, kind):
    run = getattr(scene, kind)[conn]
    tab = click_locks(page, run, "work")
    expect(locks_frame(tab).locator("#live .name")).to_have_text([NAMES[conn]])
    section = "live" if kind == "waiters" else "skips"
    rows(tab, section, NAMES[conn]).get_by_role("link", name="observed_holder.work").first.click()
    expect_log_of(tab, scene.holders[conn])
    if tab is not page:
        tab.close()


def test_the_page_follows_airflows_theme_and_time_zone(page, stack, theme):
    page.evaluate("localStorage.removeItem('timezone')")
    page.goto("/plugin/locks")
    since = lock_named(stack.api, IMG)["holder"]["since"]
    holder = rows(page, "live", IMG).locator(".holding")
    expect(holder).to_contain_text(f"{datetime.fromtimestamp(since, UTC):%H:%M:%S}")
    expect(locks_frame(page).locator("html")).to_have_css("color-scheme", theme)

    page.get_by_text("+00:00", exact=True).click()
    page.get_by_role("dialog").get_by_role("combobox").fill("Tokyo")
    page.get_by_role("option").first.click()
    expect(holder).to_contain_text(f"{datetime.fromtimestamp(since, ZoneInfo('Asia/Tokyo')):%H:%M:%S}")


def test_a_quick_task_and_a_skipped_member_lead_to_their_locks(page, scene, theme):
    for run, task_id, name in [(scene.quick, "work", "quick"), (scene.group, "group.work", "cron.job")]:
        path = f"/api/v2/dags/{run.dag_id}/dagRuns/{run.run_id}/taskInstances/{task_id}/links"
        assert checked(run.stack.api.get(path))["extra_links"]["Locks"], run.describe()
        tab = click_locks(page, run, task_id)
        banner = f"Only {name}, for {run.dag_id}.{task_id} in run {run.run_id}."
        expect(locks_frame(tab).locator("#focus > span")).to_have_text(banner)
        expect(locks_frame(tab).locator("#timeline .name")).to_have_text([name])
        if tab is not page:
            tab.close()


def test_the_view_follows_the_address(page, scene, theme):
    frame = locks_frame(page)

    def expect_narrowed(narrowed):
        expect(frame.locator("#timeline .name", has_text="quick")).to_be_visible()
        expect(rows(page, "live", IMG)).to_have_count(0 if narrowed else 1)
        expect(frame.locator("#focus")).to_be_visible(visible=narrowed)

    page.goto("/plugin/locks?dag_id=observed_quick")
    expect_narrowed(True)
    page.get_by_role("link", name="Locks").click()
    expect_narrowed(False)
    page.go_back()
    expect_narrowed(True)
    page.reload()
    frame.get_by_role("button", name="Show all locks").click()
    expect_narrowed(False)
    page.reload()
    expect_narrowed(False)
    frame.locator(".lock", has_text="quick").locator(".event").click()
    expect_log_of(page, scene.quick)


def test_the_data_goes_when_the_user_logs_out_in_another_tab(chromium, stack, scene, theme):
    page = browser.log_in(chromium, stack, "viewer", color_scheme=theme)
    with page.context as context:
        page.goto("/plugin/locks")
        expect(rows(page, "live", IMG)).to_be_visible()
        expect(locks_frame(page).locator("html")).to_have_css("color-scheme", theme)
        context.new_page().goto("/api/v2/auth/logout")
        expect(locks_frame(page).get_by_role("alert")).to_contain_text("Your login has ended")
        assert "observed_" not in locks_frame(page).locator("body").inner_html()


@pytest.mark.parametrize("path", ["", "api/locks", "api/history", "locks.js", "locks.css", "index.html"])
def test_every_route_needs_a_login_and_only_reads(stack, path):
    url = f"{stack.url}/mysqllock/{path}"
    assert httpx.get(url, trust_env=False).status_code == 401
    assert httpx.get(url, headers={"Authorization": "Bearer wrong"}, trust_env=False).status_code in (401, 403)
    assert stack.api.get(url).status_code == 200
    assert stack.api.post(url).status_code == 405


def test_a_user_sees_nothing_of_a_dag_that_they_may_not_read(stack, scene):
    viewer = stack.login("viewer")
    for secret in ("secret_holder", "secret.customer"):
        assert secret in json.dumps(overview(stack.api))
        assert secret not in json.dumps(overview(viewer))
    assert lock_named(viewer, "shared.with.secret")["holder"]["hidden"]
    assert lock_named(viewer, IMG)["holder"]["url"]
    task = {"dag_id": "secret_holder", "run_id": "secret_holder.mariadb", "task_id": "work"}
    for path in ("/mysqllock/api/locks", "/mysqllock/api/history"):
        assert viewer.get(path, params=task).status_code == 403
        assert "secret.customer" in stack.api.get(path).text
        assert not re.search("secret_holder|secret.customer", json.dumps(checked(viewer.get(path))))
    assert overview(stack.api, **task)["focus"] == ["secret.customer"]


def test_a_task_with_no_dag_is_refused(stack):
    answer = stack.api.get("/mysqllock/api/locks", params={"task_id": "work"})
    assert answer.status_code == 422
    assert "give its dag_id too" in answer.text


def test_a_foreign_holder_shows_if_a_task_wants_its_lock_or_with_a_grant(stack, scene):
    holder = lock_named(stack.api, "cron.job")["holder"]
    assert (holder["connection_id"], holder["user"], holder["task"]) == (scene.foreign.thread_id(), "nogrants", None)
    assert "only.foreign" not in json.dumps(overview(stack.api)).lower()

    listed = json.loads(stack.cli("mysqllock", "list", "--conn-id", "granted", "-o", "json").stdout)
    holders = {row["lock"].lower(): row for row in listed if row["role"] == "holder"}
    assert holders["only.foreign"]["connection_id"] == str(scene.foreign.thread_id())
    assert "stop the program" in holders["only.foreign"]["how_to_end"]
    assert holders[IMG]["dag_id"] == "observed_holder"
    assert not [name for name in holders if name.startswith("mysqllock:")]


def test_a_connection_that_is_not_configured_is_named_and_not_read(stack, scene):
    found = overview(stack.api)
    assert found["unlisted"] == [{"conn_id": "unlisted", "dag_id": "observed_holder"}]
    assert [server["conn_id"] for server in found["servers"]] == ["mysql", "mariadb", "flaky"]
    assert not lock_named(stack.api, "elsewhere")


def test_a_silent_server_costs_only_its_own_locks(stack, scene, flaky, mariadb):
    flaky.partition()
    try:
        found, for_viewer = overview(stack.api), overview(stack.login("viewer"))
    finally:
        flaky.heal()
    assert [server["conn_id"] for server in found["servers"] if server["error"]] == ["flaky"]
    assert {IMG, LINK} <= {lock["name"] for lock in found["locks"]}
    assert mariadb.passwords["nogrants"] not in json.dumps(found)
    assert for_viewer["servers"][2]["error"] == "Someone who may read the connection sees why."


def test_requests_that_wait_for_a_silent_server_do_not_hold_up_the_rest_of_airflow(stack, scene, flaky):
    flaky.partition()
    with ThreadPoolExecutor(80) as pool:
        try:
            requests = [pool.submit(stack.api.get, "/mysqllock/api/locks", timeout=300) for _ in range(80)]
            wait(requests, return_when=FIRST_COMPLETED)
            checked(stack.api.get("/api/v2/pools"))
            answered = sum(request.done() for request in requests)
        finally:
            flaky.heal()
    assert answered < 40, "Airflow's 40 threads were all taken."
    assert all(request.result().is_success for request in requests)


def test_the_cli_lists_locks_and_says_how_to_end_a_holder(stack, scene):
    listed = yaml.safe_load(stack.cli("mysqllock", "list", "--output", "yaml").stdout)
    assert sorted(row["role"] for row in listed if row["lock"] == IMG) == ["deferred", "holder", "waiter"]

    shown = stack.cli("mysqllock", "show", f" {LINK} ").stdout
    assert re.search(r"\[x\]\(y\) +\| mariadb +\| holder .* observed_holder\.work", shown)
    assert f"On connection 'mysql', lock '{LINK}' is free." in shown
    assert "mark observed_holder.work of run observed_holder.mariadb as failed" in shown
    assert IMG not in shown


def test_the_cli_fails_on_a_server_that_it_cannot_read(stack, scene):
    result = stack.cli("mysqllock", "list", "--conn-id", "mysql,closed,undefined", check=False)
    assert result.returncode == 1
    assert IMG in result.stdout
    assert "Connection 'closed' could not be read" in result.stderr
    assert "`undefined` isn't defined" in result.stderr


def test_check_passes_connections_to_one_server_and_says_what_each_sees(stack):
    plain, granted = json.loads(stack.cli("mysqllock", "check", "mysql", "granted", "-o", "json").stdout)
    assert plain["excludes"] == granted["excludes"] == ["mysql", "granted"]
    assert plain["sees"] == ["holder's user and host", "holder's task"]
    assert granted["sees"] == [*plain["sees"], "all locks"]
    assert (plain["tls"], plain["problems"]) == ("yes", [])
    assert re.match(r"\d+\.\d+", plain["version"])
    assert re.fullmatch(r"It started .* ago\. \[mysqllock\] failover_delay is 0, .*", plain["failover"])


def test_check_fails_two_servers_and_a_dead_one(stack):
    result = stack.cli("mysqllock", "check", "mysql", "mariadb", "closed", check=False)
    assert result.returncode == 1
    assert "mysql: Its locks do not exclude sessions of 'mariadb'" in result.stderr
    assert "closed: Cannot connect" in result.stderr


def test_a_rescheduled_waiter_shows_with_its_reason_and_with_its_paused_dag(stack, scene):
    run = start(stack, "observed_patient", "mysql", IMG)
    run.wait_task("work", "up_for_reschedule", timeout=300)
    stack.pause(run.dag_id)
    waiter = run.until(lambda: (last := lock_named(stack.api, IMG)["waiters"][-1])["paused"] and last)
    assert (waiter["task"]["run_id"], waiter["rescheduled"], waiter["place"]) == (run.run_id, True, None)
    assert "conf" in waiter["reason"]
    run.mark("work", "failed")


def test_an_edited_record_does_not_break_the_page(stack, scene):
    run = scene.waiters["mariadb"]
    path = f"/api/v2/dags/{run.dag_id}/dagRuns/{run.run_id}/taskInstances/work/xcomEntries/_mysqllock"
    checked(stack.api.patch(path, json={"value": [{"state": "holding", "names": 3}]}))
    lock = lock_named(stack.api, LINK)
    assert (lock["holder"]["task"]["dag_id"], lock["waiters"]) == ("observed_holder", [])


def test_marking_a_run_that_has_a_skip_keeps_the_note_that_comes_with_it(stack, scene):
    run = scene.skippers["foreign"]
    path = f"/api/v2/dags/{run.dag_id}/dagRuns/{run.run_id}"
    checked(stack.api.patch(path, json={"state": "failed", "note": "Marked."}))
    assert (run.state, run.note.split("\n\n")[0]) == ("failed", "Marked.")


def test_the_page_follows_a_hand_off_and_a_skip_still_leads_to_its_holder(page, stack, scene):
    page.goto("/plugin/locks")
    expect(rows(page, "live", LINK).locator(".holding a")).to_have_text("observed_holder.work")
    assert finish(scene.holders["mariadb"]) == "success"
    expect(rows(page, "live", LINK).locator(".holding a")).to_have_text("observed_waiter.work")
    assert finish(scene.waiters["mariadb"]) == "success"
    expect(rows(page, "live", LINK)).to_have_count(0)
    rows(page, "skips", LINK).get_by_role("link", name="observed_holder.work").first.click()
    expect_log_of(page, scene.holders["mariadb"])
    expect(page.get_by_text("At work.")).to_be_visible()


def test_a_group_shows_its_holder_its_members_and_a_members_own_lock(stack, scene):
    run = start(stack, "observed_group", "mariadb", "grouped")
    name = "grouped (within its group)"
    inner = run.until(lambda: (lock := lock_named(stack.api, name)) and lock["holder"] and lock, 300)
    assert inner["holder"]["task"]["task_id"] == "group.work"
    assert inner["holder"]["url"].endswith("/tasks/group.work/mapped/0?try_number=1")
    members = run.until(lambda: lock_named(stack.api, "grouped")["members"])
    assert [member["task"] for member in members] == [inner["holder"]["task"]]
    assert lock_named(stack.api, "grouped")["holder"]["task"]["task_id"] == "group.lock_hold"
    assert finish(run) == "success"


def test_a_loss_reaches_the_timeline_and_metrics_reach_statsd_with_bounded_tags(stack, scene, statsd, mysql):
    mysql.sql(f"KILL {lock_named(stack.api, IMG)['holder']['connection_id']}")
    assert scene.holders["mysql"].wait(300) == "failed"
    assert finish(scene.waiters["mysql"]) == finish(scene.deferred) == "success"
    (lost,), (waited,) = (events(stack, run) for run in (scene.holders["mysql"], scene.deferred))
    assert (lost["kind"], waited["kind"]) == ("lost", "held")
    assert lost["since"] < waited["asked"] < lost["until"] < waited["until"]

    def values(metric, dag_id):
        pattern = rf"airflow\.mysqllock\.{metric},dag_id={dag_id},task_id=\w+:([\d.]+)\|(?:c|ms)"
        return [float(match[1]) for line in statsd.lines if (match := re.fullmatch(pattern, line))]

    until(lambda: values("hold_time", "observed_deferred"))
    assert values("acquired", "secret_holder") == [1, 1]
    assert values("busy", "observed_skipper") == values("skipped", "observed_skipper") == [1] * 4
    assert values("error", "observed_holder") == values("lost", "observed_holder") == [1]
    assert values("deferred", "observed_deferred")
    assert values("wait_time", "observed_deferred")[0] > 1000, "The time in the triggerer counts."
    assert max(values("hold_time", "observed_holder")) > 1000
    assert all(re.match(r"airflow\.mysqllock\.\w+,dag_id=\w+,task_id=[\w.]+:", line) for line in statsd.lines)


def test_check_fails_a_read_only_server(stack, mariadb):
    mariadb.sql("SET GLOBAL read_only=1")
    try:
        result = stack.cli("mysqllock", "check", check=False)
    finally:
        mariadb.sql("SET GLOBAL read_only=0")
    assert result.returncode == 1
    assert "mariadb: Tasks will refuse this server: it is read-only" in result.stderr
    assert "mysql:" not in result.stderr
