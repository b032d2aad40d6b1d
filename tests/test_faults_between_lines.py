"""A timeout or a loss strikes at each point of an acquire and a release in turn."""

import itertools
import resource
import signal
import sys
from contextlib import contextmanager
from functools import partial

import pytest

from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock._core.process import interrupts
from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook
from devstack.wait import until


class Timeout(BaseException):
    """Like Airflow's, which a signal handler raises for execution_timeout."""


@contextmanager
def at_point(number, strike):
    """Call `strike` at the n-th point where Python runs signal handlers: a function's start, or a C call's end."""
    points, places = itertools.count(), []

    def profile(frame, event, arg):
        ours = frame.f_globals["__name__"].startswith(("airflow_provider_mysqllock", "signal"))
        if ours and event in ("call", "c_return") and next(points) == number:
            places.append(f"{frame.f_globals['__name__']}:{frame.f_lineno}")
            strike()

    sys.setprofile(profile)
    try:
        yield places
    finally:
        sys.setprofile(None)


@pytest.fixture
def outcomes(mysql, make_conn, lock_name):
    """For each point: where `strike(session)` was called, whether that was before the end of the work, the error."""
    conn_id, name = make_conn(mysql, ssl_mode="DISABLED"), parse_name(lock_name)
    free = f"SELECT IS_FREE_LOCK({name.sql}) AND IS_FREE_LOCK({name.marker_sql})"
    handlers = {signal.SIGTERM: lambda *_: None, signal.SIGURG: signal.SIG_DFL}
    limits = resource.getrlimit(10)  # The tag.

    def run(strike):
        for number in itertools.count():
            early, error = True, None
            with MySqlLockHook(conn_id, force_stop=True) as hook:
                with hook.lock(lock_name):
                    session = hook._session()
                try:
                    with at_point(number, partial(strike, session)) as places, hook.lock(lock_name):
                        early = bool(places) and hook._locker._session is session  # Or it was replaced in time.
                except BaseException as raised:
                    error = raised
            if not places:
                assert number > 100
                return
            until(lambda: mysql.sql(free) == [(1,)], what=f"the lock to be free after {places}", interval=0.002)
            assert not interrupts.targets, places
            assert resource.getrlimit(10) == limits, places
            assert {signum: signal.getsignal(signum) for signum in handlers} == handlers, places
            yield places, early, error

    before = signal.signal(signal.SIGTERM, handlers[signal.SIGTERM])
    yield run
    signal.signal(signal.SIGTERM, before)


def test_a_timeout_comes_through_and_leaves_nothing_behind(outcomes):
    def time_out(session):
        raise Timeout

    for place, _, error in outcomes(time_out):
        assert isinstance(error, Timeout), place


@pytest.mark.slow
@pytest.mark.release
def test_a_loss_before_the_works_end_is_an_error_and_leaves_nothing_behind(outcomes, mysql):
    def kill(session):
        mysql.sql(f"KILL {session.main_id}")
        until(lambda: session.ended, interval=0.001)

    for place, early, error in outcomes(kill):
        assert isinstance(error, LockError) or not (early or error), (place, error)
