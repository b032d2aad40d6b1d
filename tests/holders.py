"""A holder in a process of its own, a successor that waits for it, and the timestamps of both."""

import ctypes
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

from airflow_provider_mysqllock._core.lock.names import parse_name
from devstack import processes
from devstack.wait import until

TICK = 'n=0; while [ $n -lt 3000 ] && date +%s.%N >> "$0"; do sleep 0.01; n=$((n+1)); done'


class Work:
    """What a body gets, in the holder's process."""

    def __init__(self, hook, name, folder):
        self.hook, self.name, self.folder = hook, name, folder

    def tick(self):
        with (self.folder / "ticks").open("a") as file:
            file.write(f"{time.time()}\n")

    def go_on(self, seconds=60):
        """Work until told to finish."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not (self.folder / "finish").exists():
            self.tick()
            time.sleep(0.005)

    def say(self, key, value=""):
        (self.folder / f"{key}.tmp").write_text(str(value))
        (self.folder / f"{key}.tmp").rename(self.folder / key)

    def shell(self, script=TICK, **options):
        """Start a shell that leaves timestamps too."""
        ticks = self.folder / "child-ticks"
        child = subprocess.Popen(["/bin/sh", "-c", script, str(ticks)], **options)
        until(ticks.exists, what="the child's first timestamp")
        return child


def hold_the_gil(seconds):
    """One C call that keeps the GIL. A signal that reached this thread would cut it short."""
    assert ctypes.PyDLL(None).usleep(int(seconds * 1e6)) == 0


def steady(work):
    work.go_on()


def slow_to_stop(work):
    """Work whose clean-up takes a while, so that a successor who came at once would overlap."""
    try:
        work.go_on()
    finally:
        work.say("interrupted", time.time())
        work.go_on(0.3)


def deaf(work):
    try:
        work.go_on()
    except BaseException:
        work.go_on()


def _hold(body, connection, name, folder, options, prepare):
    os.environ["AIRFLOW__MYSQLLOCK__FAILOVER_DELAY"] = str(options.pop("failover_delay", 0))
    if prepare:
        prepare()
    try:
        with processes.make_hook(connection, **options) as hook:
            work = Work(hook, name, folder)
            with hook.lock(name, timeout=None):
                session = hook._session()
                work.say("sessions", f"{session.main_id} {session.marker.thread_id()}")
                body(work)
    except BaseException as error:
        work.say("outcome", f"{type(error).__name__}: {error}")
    else:
        work.say("outcome", "success")


class Holder:
    """Runs `body(work)` under the lock. `prepare` runs first, in the same process."""

    def __init__(self, folder, server, name, body=steady, *, port=None, prepare=None, suffix="", **options):
        name += suffix
        self.folder, self.server, self.name = folder, server, name
        folder.mkdir()
        options = {"lease": 30, "force_stop": True, **options}
        connection = server.connection_json(port=port)
        self.process = processes.start(_hold, body, connection, name, folder, options, prepare, log=folder / "log")
        self.session_id, self.marker_id = map(int, self.heard("sessions").split())
        until(self.ticks, what="the work's first timestamp")

    def heard(self, key):
        until((self.folder / key).exists, timeout=30, what=f"the holder's {key}")
        return (self.folder / key).read_text()

    def ticks(self):
        return [float(line) for path in self.folder.glob("*ticks") for line in path.read_text().split()]

    def last_tick(self):
        """The old work's last timestamp, after long enough for any process that lives on to leave another."""
        self.exit_code()
        time.sleep(0.15)
        return max(self.ticks())

    def finish(self):
        (self.folder / "finish").touch()
        return self.outcome()

    def outcome(self):
        return self.heard("outcome")

    def exit_code(self):
        self.process.join(30)
        return self.process.exitcode

    def log(self):
        return (self.folder / "log").read_text()

    def kill_session(self):
        self.server.sql(f"KILL {self.session_id}")

    def end(self):
        (self.folder / "finish").touch()
        with suppress(ProcessLookupError):  # The idle workers of a pool would outlive it.
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()


class Successor(threading.Thread):
    """The next holder, waiting already. `plain=True` makes it a bare GET_LOCK client."""

    def __init__(self, server, name, *, plain=False):
        super().__init__(daemon=True)
        self.server, self.lock_name, self.plain = server, name, plain
        self.first_tick = None
        self.start()
        until(lambda: self.first_tick or is_waited_for(server, name), what="the successor to wait")

    def run(self):
        if self.plain:
            with self.server.connect() as connection, connection.cursor() as cursor:
                cursor.execute("SELECT GET_LOCK(%s, 60)", [self.lock_name])
                assert cursor.fetchone() == (1,)
                self.first_tick = time.time()
        else:
            with processes.make_hook(self.server.connection_json()) as hook, hook.lock(self.lock_name, timeout=60):
                self.first_tick = time.time()

    def started_at(self):
        self.join(60)
        assert self.first_tick, "The successor never got the lock."
        return self.first_tick


def is_waited_for(server, name):
    """The connection ids that wait for a name, or in its line."""
    rows = server.sql(
        "SELECT ID FROM information_schema.PROCESSLIST WHERE STATE IN ('User lock', 'User sleep')"
        " AND (LOCATE(%s, INFO) OR LOCATE(%s, INFO))",
        [name, parse_name(name).key],
    )
    return [row[0] for row in rows]


def owner(server, name):
    return server.sql("SELECT IS_USED_LOCK(%s)", [name])[0][0]
