"""Wait on a condition instead of sleeping."""

import time
from collections.abc import Callable


def until[T](predicate: Callable[[], T | None], timeout: float = 30, what: str = "", interval: float = 0.02) -> T:
    """Return the first truthy result of `predicate`, or raise TimeoutError naming `what`."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"Waited {timeout:g} s for {what or predicate}")
        time.sleep(interval)
    return result
