"""The protections do no harm while nothing is wrong, and leave nothing behind."""

import gc
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from holders import Successor, owner
from pymysql.cursors import SSCursor

from airflow_provider_mysqllock._core.process import children, sentinel_main
from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook
from devstack import processes
from devstack.wait import until


def forks_children_that_end(work):
    for leave in (lambda: os._exit(0), work.hook.close, gc.collect, lambda: work.hook.release(work.name)):
        if not (pid := os.fork()):
            leave()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    if not (pid := os.fork()):
        with pytest.raises(LockError, match="parent process"):
            work.hook.run("SELECT 1")
        with pytest.raises(LockError, match="parent process"):
            work.hook.acquire("another")
        time.sleep(0.2)  # For any signal that it might send its parent.
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    work.hook.run("SELECT 1")
    work.go_on()


def test_the_parent_keeps_the_lock_whatever_a_forked_child_does(hold, server, lock_name):
    holder = hold(forks_children_that_end)
    successor = Successor(server, lock_name, plain=True)

    assert holder.finish() == "success"
    assert holder.last_tick() < successor.started_at()


def forks_a_child_that_lives_on(work):
    if not os.fork():
        until((work.folder / "finish").exists, timeout=60)
        os._exit(0)
    work.go_on()


def test_a_forked_child_never_keeps_the_lock(hold, server, lock_name):
    holder = hold(forks_a_child_that_lives_on, force_stop=False)
    successor = Successor(server, lock_name)
    killed_at = time.time()
    os.kill(holder.process.pid, signal.SIGKILL)

    assert max(holder.ticks()) < successor.started_at() < killed_at + 5


def uses_processes(work):
    with multiprocessing.Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
        pool.close()  # Leaving the block would rely on SIGTERM, which the children of a task ignore, lock or no lock.
        pool.join()
    child = subprocess.Popen(["true"])
    assert os.wait() == (child.pid, 0)
    with pytest.raises(ChildProcessError):
        os.wait()
    work.tick()


def test_multiprocessing_and_os_wait_work_as_before(hold):
    assert hold(uses_processes).outcome() == "success"


def leaves_a_generator_early(work):
    def rows():
        with processes.make_hook(work.hook.connection.as_json(), force_stop=True) as hook, hook.lock(f"{work.name}.2"):
            yield work.shell()

    child = next(rows())
    assert child.poll() is None
    child.kill()


def test_leaving_a_generator_early_stops_nothing(hold):
    assert hold(leaves_a_generator_early).outcome() == "success"


def start_a_bystander():
    sys.bystander = subprocess.Popen(["sleep", "30"], start_new_session=True)


def names_the_bystander(work):
    work.say("bystander", sys.bystander.pid)
    work.go_on()


@pytest.mark.parametrize("fault", ["session", "process"])
def test_a_process_from_before_the_lock_is_left_alone(hold, server, lock_name, fault):
    holder = hold(names_the_bystander, prepare=start_a_bystander)
    bystander = psutil.Process(int(holder.heard("bystander")))
    successor = Successor(server, lock_name)
    holder.kill_session() if fault == "session" else holder.process.kill()
    successor.started_at()

    assert bystander.status() == psutil.STATUS_SLEEPING
    bystander.kill()


def test_signal_handlers_and_limits_are_restored(conn_id, lock_name):
    def state():
        return [signal.getsignal(number) for number in signal.valid_signals()], resource.getrlimit(10)

    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        before = state()
        with MySqlLockHook(conn_id, force_stop=True) as hook, MySqlLockHook(conn_id, force_stop=True) as inner:
            with hook.lock(lock_name), inner.lock(f"{lock_name}.inner"):
                assert state() != before
            assert state() == before
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_a_statement_longer_than_the_lease_is_no_loss(conn_id, lock_name):
    with MySqlLockHook(conn_id, lease=2) as hook, hook.lock(lock_name):
        assert hook.get_first("SELECT SLEEP(3)") == (0,)


@pytest.mark.parametrize("row_bytes", [1, 200_000], ids=["server has sent it all", "server waits to send"])
def test_a_stream_that_pauses_for_longer_than_the_lease_is_no_loss(conn_id, lock_name, row_bytes):
    with MySqlLockHook(conn_id, lease=2) as hook, hook.lock(lock_name):
        cursor = hook.get_conn().cursor(SSCursor)
        cursor.execute(f"SELECT REPEAT('x', {row_bytes}) FROM information_schema.COLLATIONS LIMIT 100")
        cursor.fetchone()
        time.sleep(3)
        assert len(cursor.fetchall()) == 99
        assert hook.get_first("SELECT 1") == (1,)


def test_heartbeats_leave_results_and_the_transaction_alone(conn_id, server, table, lock_name):
    with MySqlLockHook(conn_id, lease=2) as hook, hook.lock(lock_name), hook.transaction() as cursor:
        cursor.execute(f"INSERT IGNORE INTO {table} VALUES (1), (2), (2)")
        time.sleep(0.5)
        cursor.execute("SELECT ROW_COUNT(), @@warning_count; SELECT 'second'")
        time.sleep(0.5)
        assert cursor.fetchall() == ((2, 1),)
        assert cursor.nextset()
        assert cursor.fetchall() == (("second",),)
        assert server.sql(f"SELECT * FROM {table}") == []
    assert server.sql(f"SELECT * FROM {table}") == [(1,), (2,)]


def test_threads_can_share_the_session_for_sql(conn_id, lock_name):
    with MySqlLockHook(conn_id, lease=2, log_sql=False) as hook, hook.lock(lock_name), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: hook.get_first(f"SELECT {n}")[0], range(400))) == list(range(400))


def test_threads_cannot_share_a_hook_for_locking(hook, lock_name):
    with hook.lock(lock_name), ThreadPoolExecutor(1) as pool, pytest.raises(LockError, match="hook of its own"):
        pool.submit(hook.acquire, lock_name).result()


def test_a_second_connection_that_is_opened_later_gets_a_fresh_password(mysql, make_conn, lock_name, monkeypatch):
    """A stand-in for RDS, whose IAM passwords expire: the account's password is changed."""
    user, passwords = f"iam_{lock_name[-12:]}", ["first"]
    mysql.sql(f"CREATE USER {user} IDENTIFIED BY 'first'")
    monkeypatch.setitem(mysql.passwords, user, "")
    monkeypatch.setattr(MySqlLockHook, "get_iam_token", lambda *_: (passwords[-1], mysql.port))
    with MySqlLockHook(make_conn(mysql, user=user, iam=True)) as hook:
        hook.run("DO 1")
        mysql.sql(f"ALTER USER {user} IDENTIFIED BY 'second'")
        passwords.append("second")
        assert hook.acquire(lock_name)
    mysql.sql(f"DROP USER {user}")


def test_a_collected_hook_closes_its_session_unless_it_holds_a_lock(conn_id, server, lock_name):
    (idle,) = MySqlLockHook(conn_id).get_first("SELECT CONNECTION_ID()")
    hook = MySqlLockHook(conn_id)
    hook.acquire(lock_name)
    locker = hook._locker
    del hook
    gc.collect()

    until(lambda: not server.sql(f"SELECT 1 FROM information_schema.PROCESSLIST WHERE ID = {idle}"))
    assert owner(server, lock_name)
    locker.close()


def _open_many_hooks(connection, name, count):
    def use(n):
        with processes.make_hook(connection, force_stop=True) as hook:
            try:
                with hook.lock(name, timeout=5):
                    sentinels.append(psutil.Process(hook._session().sentinel.pid))
                    if n % 10 == 0:
                        hook.run("KILL CONNECTION_ID()")
                        time.sleep(5)
            except LockError:
                assert n % 10 == 0

    def resources():
        return psutil.Process().num_threads(), psutil.Process().num_fds(), threading.active_count()

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    sentinels = []
    use(1)
    before = resources()
    gc.disable()  # Nothing may depend on the collector.
    for n in range(count):
        use(n)
    until(lambda: resources() == before and all(map(gone, sentinels)), what="everything to be given back")
    assert not psutil.Process().children()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.release])])
def test_nothing_is_left_after_many_hooks(server, lock_name, tmp_path, count):
    connection = server.connection_json("nogrants")
    process = processes.start(_open_many_hooks, connection, lock_name, count, log=tmp_path / "log")
    process.join()

    assert process.exitcode == 0, (tmp_path / "log").read_text()[-3000:]
    until(lambda: not server.sql("SELECT 1 FROM information_schema.PROCESSLIST WHERE USER = 'nogrants'"))


@pytest.mark.parametrize("work_ends", [True, False])
def test_a_slow_sentinel_spares_what_it_finds_after_the_work_has_ended(monkeypatch, work_ends):
    """Both connections are cut. By the time that it has found a process, that may be a later lock's."""
    (main, main_peer), (marker, marker_peer), (orders, holder) = (socket.socketpair() for _ in range(3))
    graces = dict.fromkeys(("lease", "main_grace", "marker_grace", "unguarded_grace", "overdue", "probe_timeout"), 60)
    sockets = {"orders": orders.fileno(), "main": main.fileno(), "marker": marker.detach()}
    watch = sentinel_main.Watch(holder=0, heartbeat_thread=0, **sockets, **graces)
    killed = []

    def end_the_work():
        holder.sendall(b"0 0 -1 0 \n")
        holder.close()

    def find(self):
        if work_ends:
            end_the_work()
        return {"a process"}

    def send(pids, signum):
        killed.extend(pids)
        if not work_ends:
            end_the_work()

    monkeypatch.setattr(children.Children, "find", find)
    monkeypatch.setattr(children, "send", send)
    with main, orders:
        holder.sendall(b"%f 2 -1 0 reason\n" % (time.monotonic() + 60))
        main_peer.close()
        marker_peer.close()
        watch.run()

    assert killed == ([] if work_ends else ["a process"])
