"""A timeout that strikes anywhere in a `with` leaves the package's mutex free."""

import signal
from concurrent.futures import ThreadPoolExecutor

from airflow_provider_mysqllock._core.process.mutex import Mutex


class Timeout(BaseException):
    pass


def time_out(*_):
    raise Timeout


def enter_for_ever(mutex):
    signal.setitimer(signal.ITIMER_PROF, 0.0001)  # The other timer is pytest-timeout's.
    while True:
        with mutex:
            pass


def test_another_thread_gets_the_mutex_after_each_of_many_real_signals():
    before = signal.signal(signal.SIGPROF, time_out)
    try:
        with ThreadPoolExecutor(1) as other:
            for _ in range(100):  # Many of these would leave a threading.RLock held.
                mutex = Mutex()
                try:
                    enter_for_ever(mutex)
                except Timeout:
                    assert other.submit(mutex.acquire, blocking=False).result()
    finally:
        signal.signal(signal.SIGPROF, before)
