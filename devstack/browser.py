"""The Chromium on PATH, logged in to a private Airflow."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from playwright.sync_api import Page, sync_playwright

from devstack.airflow import AirflowStack
from devstack.servers import NotInstalledError


@contextmanager
def logged_in(stack: AirflowStack, user: str, **options: Any) -> Iterator[Page]:
    """Go through the login form. `options` are those of Playwright's `new_context`."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        raise NotInstalledError("Chromium is not installed (Debian's chromium has it)")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        page = browser.new_context(base_url=stack.url, locale="en-US", **options).new_page()
        page.set_default_timeout(90_000)
        page.goto("/")
        page.fill("input[name=username]", user)
        page.fill("input[name=password]", stack.passwords[user])
        page.click("button[type=submit]")
        page.get_by_role("link", name="Locks").wait_for()
        yield page
