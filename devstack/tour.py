"""Give the Locks page something to show, by running the examples, and take the manual's pictures of it."""

from devstack import ROOT, browser
from devstack.airflow import AirflowStack
from devstack.runs import Run, checked

IMAGES = ROOT / "docs" / "images"


def make_history(airflow: AirflowStack, billing_lock: str) -> None:
    """Leave shared holds, waits, a loss and skips in a row behind, and some locks held for the next ten minutes."""

    def parties(name: str, role: str) -> list[dict]:
        locks = checked(airflow.api.get("/mysqllock/api/locks"))["locks"]
        return [party for lock in locks if lock["name"] == name for party in lock[role] if party["url"]]

    def hold_billing(dag_id: str) -> Run:
        run = airflow.trigger(dag_id, {"seconds": 600})
        run.until(lambda: any(one["task"]["run_id"] == run.run_id for one in parties(billing_lock, "holders")))
        return run

    doomed = hold_billing("billing_refresh")
    airflow.trigger("reload_orders")
    airflow.trigger("order_reports").wait()
    (holder,) = parties(billing_lock, "holders")
    airflow.server.sql("KILL %s", [holder["connection_id"]])
    doomed.wait()

    hold_billing("billing_backfill")
    for _ in range(3):
        airflow.trigger("billing_refresh").wait()
    airflow.trigger("billing_refresh", {"seconds": 5})  # Its conf is work of its own, so it waits.
    calls = airflow.trigger("calls_per_tenant", {"seconds": 300, "tenants": ["acme"] * 4})
    calls.until(lambda: len(parties("vendor.acme", "holders")) == 3 and parties("vendor.acme", "waiters"))


def take_screenshots(airflow: AirflowStack) -> None:
    with browser.chromium() as chromium:
        for theme, file in {"light": "locks.png", "dark": "locks-dark.png"}.items():
            size = {"viewport": {"width": 1360, "height": 1000}, "device_scale_factor": 1.5}
            page = browser.log_in(chromium, airflow, "admin", color_scheme=theme, **size)
            page.goto("/plugin/locks")
            frame = page.frame_locator("iframe[title=Locks]")
            frame.locator(".event").first.wait_for()
            # The light one ends below the timeline, and the dark one has the whole page.
            box = frame.locator("#timeline" if theme == "light" else "footer").bounding_box()
            page.set_viewport_size({"width": 1360, "height": round(box["y"] + box["height"] + 20)})
            page.screenshot(path=IMAGES / file)
            page.context.close()
