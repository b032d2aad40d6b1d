"""What a waiter is told about a holder, by a server that grants it nothing."""

import json
import logging
import multiprocessing
import re
import subprocess
import sys
import threading

import pytest
from markdown_it import MarkdownIt

from airflow_provider_mysqllock._airflow.metadata import TaskRow
from airflow_provider_mysqllock._airflow.record import Record
from airflow_provider_mysqllock._core.lock import holders, survey, waiting
from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock._monitor.notes import with_skips
from airflow_provider_mysqllock._tasks import publisher as _publisher
from airflow_provider_mysqllock._values.holder import TaskIdentity, duration
from airflow_provider_mysqllock.errors import LockBusyError
from airflow_provider_mysqllock.hooks import MySqlLockHook
from devstack import servers
from devstack.wait import until


@pytest.fixture
def hook(server, make_conn):
    with MySqlLockHook(make_conn(server, user="nogrants"), lease=3) as hook:
        yield hook


@pytest.fixture
def foreign(server, lock_name):
    with server.connect(user="nogrants") as connection:
        connection.query(f"DO GET_LOCK('{lock_name}', 0)")
        yield connection


def test_a_waiter_names_a_foreign_holder_at_once_and_then_now_and_again(hook, foreign, lock_name, caplog, monkeypatch):
    monkeypatch.setattr(waiting, "_REPORT_EVERY", 0.3)
    holder = rf"Lock '{lock_name}' is held by MySQL connection {foreign.thread_id()} \(nogrants@\S+\)"
    with caplog.at_level(logging.INFO, waiting.log.name), pytest.raises(LockBusyError, match=holder):
        hook.lock(lock_name, timeout=1.8).__enter__()
    reports = [message for message in caplog.messages if re.match(holder + "; waiting", message)]
    assert len(reports) >= 2


def test_a_session_of_another_account_is_known_by_its_id_alone(hook, server, lock_name):
    with server.connect() as admin:
        admin.query(f"DO GET_LOCK('{lock_name}', 0)")
        assert str(hook.holder(lock_name)) == f"MySQL connection {admin.thread_id()}"


def test_a_stamp_tells_for_how_long_until_its_session_ends(hook, foreign, lock_name):
    with survey.connect(hook._endpoint(), 30) as wire:
        holders.stamp(wire, foreign.thread_id(), 3 * 3600 + 5 * 60)
        assert str(hook.holder(lock_name)).endswith(", for 3 h 5 min)")
    until(lambda: hook.holder(lock_name).held_seconds is None)


def test_an_idle_foreign_holder_is_said_to_be(hook, foreign, lock_name, monkeypatch):
    monkeypatch.setattr(holders, "_NOTABLY_IDLE", 1)
    until(lambda: "idle for" in str(hook.holder(lock_name)), interval=0.2)


@pytest.mark.parametrize(
    ("seconds", "text"), [(-1, "0 s"), (59.9, "59 s"), (60, "1 min"), (3599, "59 min"), (90_000, "25 h 0 min")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_a_survey_reads_more_locks_than_one_query_takes(hook, server, lock_name):
    names = [parse_name(f"{lock_name}.{n}'é") for n in range(1200)]
    with server.connect() as other, survey.connect(hook._endpoint(), 30) as wire:
        other.query("DO " + ",".join(f"GET_LOCK({name.sql},0)" for name in names[::2]))
        assert [one.owner for one in survey.usage(wire, names).values()] == [other.thread_id(), None] * 600
        assert survey.listed_names(wire) is None


@pytest.mark.slow
def test_mariadb_lists_every_lock_once_its_performance_schema_is_on(mariadb, make_conn):
    options = ["--performance-schema=ON", "--performance-schema-instrument=wait/lock/metadata/sql/mdl=ON"]
    with servers.mariadb(options=options) as server, server.connect() as other:
        other.query("DO GET_LOCK(' Padded 🔒', 0)")
        with survey.connect(MySqlLockHook(make_conn(server, user="admin"))._endpoint(), 30) as wire:
            other.query("DO GET_LOCK(' Padded ', 0)")
            usage = survey.usage(wire, survey.listed_names(wire))
            assert {name.text: one.owner for name, one in usage.items()}[" Padded "] == other.thread_id()
            server.sql("UPDATE performance_schema.setup_instruments SET ENABLED='NO' WHERE NAME LIKE '%/mdl'")
            other.query("DO RELEASE_ALL_LOCKS(), GET_LOCK('unseen', 0)")
            assert survey.listed_names(wire) is None


@pytest.mark.parametrize(
    "text", ["[x](y)", "<img src=x onerror=alert(1)>", "`a`` **b**", "http://x.example", "a\n\n# b"]
)
def test_a_name_in_a_note_renders_as_its_own_text(text):
    _, line, _ = MarkdownIt().parse(with_skips("", [skip(text)]))
    assert [part.content for part in line.children if part.type == "code_inline"] == ["t", " ".join(text.split())]
    assert [part.attrs["href"] for part in line.children if part.attrs] == ["/plugin/locks?dag_id=d&run_id=r"]


def skip(name):
    record = Record("skipped", 0, 1, "c", (name,))
    return TaskRow(TaskIdentity("d", "t", "r", -1, 1), "skipped", False, None, 0, 0, record, (parse_name(name),))


def test_a_note_gains_only_what_fits():
    assert with_skips("x" * 990, [skip("n")]) == "x" * 990
    assert with_skips("x" * 900, [skip("y" * 1000)]).endswith(
        "x\n\n[A task was skipped](/plugin/locks?dag_id=d&run_id=r)"
    )


def test_a_fork_waits_for_the_record_and_starting_a_program_does_not(monkeypatch):
    monkeypatch.setattr(_publisher, "_DELAY", 600)
    published = threading.Event()
    publisher = _publisher.Publisher(lambda: published.set() or True)
    publisher.start()
    try:
        subprocess.run(["true"], preexec_fn=lambda: None, check=True)
        assert not published.is_set()
        child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not published.is_set()))
        child.start()
        child.join()
        assert child.exitcode == 0
    finally:
        publisher.stop()


def test_the_entry_points_load_neither_a_web_framework_nor_a_driver():
    script = """
import json, sys, airflow.cli.cli_config, airflow.sdk.plugins_manager
before = set(sys.modules)
from airflow_provider_mysqllock import cli, plugin, provider
provider.get_provider_info(), cli.get_cli_commands(), plugin.MySqlLockPlugin()
print(json.dumps(sorted(set(sys.modules) - before)))
"""
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", script]).splitlines()[-1])
    assert not {"fastapi", "pymysql", "airflow_provider_mysqllock._core"} & set(loaded)
    assert "airflow_provider_mysqllock.plugin" in loaded
