"""A mutex that an exception from a signal handler cannot leave held."""

import operator
import threading
from contextlib import suppress
from typing import TYPE_CHECKING


class Mutex:
    """A re-entrant lock, like ``threading.RLock``.

    Python 3.14 runs signal handlers between a built-in lock's ``__enter__`` and the block. If ``execution_timeout``
    strikes there, the lock is never released, and every other thread that needs it hangs.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.acquire, self.release = self._lock.acquire, self._lock.release

    def __enter__(self) -> None:
        try:
            self.acquire()
        except BaseException:
            with suppress(RuntimeError):  # It was still waiting for another thread.
                self.release()
            raise

    if TYPE_CHECKING:

        def __exit__(self, *exc_info: object) -> None: ...

    else:
        # A method written in Python could be struck before its first line.
        __exit__ = property(operator.attrgetter("_lock.__exit__"))
