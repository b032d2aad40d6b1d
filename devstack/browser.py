"""The Chromium on PATH, logged in to a private Airflow."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from playwright.sync_api import Browser, Page, sync_playwright

from devstack.airflow import AirflowStack
from devstack.servers import NotInstalledError


@contextmanager
def chromium() -> Iterator[Browser]:
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        raise NotInstalledError("Chromium is not installed (Debian's chromium has it)")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser


def log_in(browser: Browser, stack: AirflowStack, user: str, **options: Any) -> Page:
    """Go through the login form. `options` are those of Playwright's `new_context`."""
    page = browser.new_context(base_url=stack.url, locale="en-US", **options).new_page()
    page.set_default_timeout(90_000)
    page.goto("/")
    page.fill("input[name=username]", user)
    page.fill("input[name=password]", stack.passwords[user])
    page.click("button[type=submit]")
    page.get_by_role("link", name="Locks").wait_for()
    return page


@contextmanager
def logged_in(stack: AirflowStack, user: str, **options: Any) -> Iterator[Page]:
    with chromium() as browser:
        yield log_in(browser, stack, user, **options)
