"""A holder that is a program of its own, for platforms that have to be set up before anything is imported.

Arguments: the platform, the scene, the lock's name, and a folder for timestamps. The environment gives the connection
and the lease.
"""

import sys

if sys.argv[1] == "gevent":
    from gevent import monkey

    monkey.patch_all()

import ctypes
import os
import resource
import signal
import time
from pathlib import Path

import psutil
from holders import Work

from airflow_provider_mysqllock._core.process import children, tags
from airflow_provider_mysqllock.errors import LockError
from devstack import processes
from devstack.wait import until

RLIMIT_LOCKS = 10
PR_SET_DUMPABLE = 4


def finite_limit():
    resource.setrlimit(RLIMIT_LOCKS, (1024, 1024))


def no_free_limit():
    for limit in (RLIMIT_LOCKS, resource.RLIMIT_RSS, resource.RLIMIT_RTTIME):
        resource.setrlimit(limit, (2**40, 2**40))


def gvisor():
    """A stand-in: of the limits that could hold a tag, gVisor lets only RLIMIT_RSS be set."""
    prlimit = resource.prlimit

    def refuse(pid, limit, *value):
        if value and limit != resource.RLIMIT_RSS:
            raise PermissionError
        return prlimit(pid, limit, *value)

    resource.prlimit = refuse
    resource.setrlimit = lambda limit, value: refuse(0, limit, value)


def no_pidfd():
    """A stand-in for Linux before 5.3."""
    children._PIDFD_OPEN = 9999


def not_linux():
    """A stand-in for macOS."""
    tags.supported = lambda: False


def not_dumpable():
    """As Airflow makes a task's process."""
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)


def plain():
    pass


gevent = plain  # It has patched everything by now.


def forks_an_orphan(work):
    if not os.fork():
        if not os.fork():
            work.go_on()
        os._exit(0)
    os.wait()
    until((work.folder / "die").exists)
    os.kill(os.getpid(), signal.SIGKILL)


def sleeps(work):
    work.go_on()


def computes(work):
    """It never lets another greenlet run."""
    while not (work.folder / "finish").exists():
        work.tick()
        sum(range(200_000))


def spawns_a_greenlet(work):
    from gevent import spawn

    spawn(work.go_on, 1.5)
    time.sleep(60)


def patches_gevent_late(work):
    from gevent import monkey

    monkey.patch_all()
    work.go_on()


def counts_zombies(work):
    for _ in range(3):
        with processes.make_hook(os.environ["MYSQL"], force_stop=True) as hook, hook.lock(f"{work.name}.inner"):
            work.tick()
    time.sleep(0.5)
    work.say("zombies", sum(process.status() == psutil.STATUS_ZOMBIE for process in psutil.process_iter()))


def main(platform, scene, name, folder):
    globals()[platform]()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    work = Work(None, name, Path(folder))
    try:
        hook = processes.make_hook(os.environ["MYSQL"], force_stop=True, lease=os.environ["LEASE"])
        with hook, hook.lock(name):
            globals()[scene](work)
    except LockError as error:
        work.say("outcome", f"{type(error).__name__}: {error}")
    else:
        work.say("outcome", "success")
    time.sleep(0.5)  # Whatever has survived leaves more timestamps.


if __name__ == "__main__":
    main(*sys.argv[1:])
