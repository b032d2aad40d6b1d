"""Platforms that restrict limits, hide processes, reap no orphans, or have no real threads."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from holders import Successor, owner

from devstack import ROOT
from devstack.wait import until

pytestmark = pytest.mark.slow

IS_ROOT = os.geteuid() == 0
NAMESPACE = ["unshare", *([] if IS_ROOT else ["--map-root-user"]), "--pid", "--fork", "--mount-proc", "--kill-child"]
# Root's group and capabilities would see through hidepid. The shell is PID 1, and must outlive the holder.
HIDEPID = [
    *NAMESPACE,
    *("sh", "-c"),
    f"mount -o remount,hidepid=2{',gid=65534' if IS_ROOT else ''} /proc &&"
    ' setpriv --bounding-set=-all --inh-caps=-all "$@"; sleep 60',
    "sh",
]
UNDER_PYTHON = [*NAMESPACE, sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]


class Program:
    """Runs platform_holder.py."""

    def __init__(self, folder, server, name, platform, scene, prefix=(), lease=300):
        self.folder = folder
        script = Path(__file__).with_name("platform_holder.py")
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, script, platform, scene, name, folder],
                env={**os.environ, "PYTHONPATH": str(ROOT), "LEASE": str(lease), "MYSQL": server.connection_json()},
                stdout=log,
                stderr=log,
            )

    def heard(self, key):
        path = self.folder / key
        until(lambda: path.exists() or self.process.poll() is not None, timeout=90)
        assert path.exists(), self.log()
        return path.read_text()

    def last_tick(self):
        time.sleep(0.3)
        return max(map(float, self.heard("ticks").split()))

    def log(self):
        return (self.folder / "log").read_text()


@pytest.fixture
def server(mysql):
    return mysql


@pytest.fixture
def run(server, lock_name, tmp_path):
    programs = []

    def start(*args, **kwargs):
        programs.append(Program(tmp_path, server, lock_name, *args, **kwargs))
        return programs[-1]

    yield start
    (tmp_path / "finish").touch()
    for program in programs:
        program.process.kill()
        program.process.wait()


@pytest.mark.parametrize(
    ("platform", "prefix", "fault"),
    [
        ("finite_limit", [], "session"),
        ("gvisor", [], "process"),
        ("not_dumpable", HIDEPID, "session"),
        ("not_dumpable", HIDEPID, "process"),
    ],
    ids=["finite ulimit -x", "stand-in for gVisor", "hidepid, session killed", "hidepid, holder killed"],
)
def test_an_orphan_stops_before_the_next_holder_starts(run, server, lock_name, platform, prefix, fault):
    holder = run(platform, "forks_an_orphan", prefix)
    holder.heard("ticks")
    successor = Successor(server, lock_name)
    if fault == "session":
        server.sql(f"KILL {owner(server, lock_name)}")
        assert holder.heard("outcome").startswith("LockLostError")
        assert ("/proc hides other users' processes" in holder.log()) == bool(prefix)
    else:
        (holder.folder / "die").touch()
    started_at = successor.started_at()

    assert holder.last_tick() < started_at


@pytest.mark.parametrize(("platform", "prefix"), [("no_free_limit", []), ("no_pidfd", HIDEPID)])
def test_where_no_process_could_be_found_the_work_does_not_start(run, server, lock_name, platform, prefix):
    holder = run(platform, "sleeps", prefix)

    assert "could not be found and stopped here" in holder.heard("outcome")
    assert not (holder.folder / "ticks").exists()
    assert owner(server, lock_name) is None


def test_on_a_stand_in_for_macos_the_log_says_that_children_are_not_found(run):
    holder = run("not_linux", "sleeps")
    holder.heard("ticks")

    assert "Child processes are found on Linux only" in holder.log()


@pytest.mark.parametrize("prefix", [NAMESPACE, UNDER_PYTHON], ids=["the holder is PID 1", "its parent is"])
def test_no_zombie_is_left_where_pid_1_does_not_reap(run, prefix):
    assert run("plain", "counts_zombies", prefix).heard("zombies") == "0"


@pytest.mark.parametrize(
    ("platform", "scene"),
    [("gevent", "sleeps"), ("gevent", "computes"), ("gevent", "spawns_a_greenlet"), ("plain", "patches_gevent_late")],
)
def test_under_gevent_the_work_stops_before_the_next_holder_starts(run, server, lock_name, platform, scene):
    holder = run(platform, scene)
    holder.heard("ticks")
    successor = Successor(server, lock_name)
    server.sql(f"KILL {owner(server, lock_name)}")

    assert holder.heard("outcome").startswith("LockLostError"), holder.log()
    started_at = successor.started_at()
    assert holder.last_tick() < started_at


def test_under_gevent_work_that_never_yields_keeps_its_lock(run):
    holder = run("gevent", "computes", lease=3)
    holder.heard("ticks")
    time.sleep(4)
    (holder.folder / "finish").touch()

    assert holder.heard("outcome") == "success"
