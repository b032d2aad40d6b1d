"""A browser for the tests of one file."""

import pytest
from playwright.sync_api import expect

from devstack import browser
from devstack.servers import NotInstalledError

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def chromium():
    try:
        with browser.chromium() as found:
            yield found
    except NotInstalledError as error:
        pytest.skip(str(error))
