"""Names, and how they map to locks on the server."""

import enum
import re

import pytest
from holders import owner
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_mysqllock._core.lock.names import MEMBER_MARKERS, parse_name, parse_names, run_badge_prefix
from airflow_provider_mysqllock.hooks import MySqlLockHook


@pytest.mark.parametrize(
    ("typed", "on_server", "key"),
    [
        ("billing.task.refresh", "billing.task.refresh", "c935029d7d6fb794b5906d34"),
        (" Billing.Task.Refresh ", "Billing.Task.Refresh", "c935029d7d6fb794b5906d34"),
        ("cafe\u0301", "caf\xe9", "850f7dc43910ff890f8879c0"),
        ("Stra\u00dfe", "Stra\xdfe", "16d96952087774fee069b758"),
        (
            "Nightly load " * 6,
            "nightly_load_nightly_load_nightly_load_~1fe75e4c72ee6c6ba47c0bed",
            "1fe75e4c72ee6c6ba47c0bed",
        ),
        ("deploy \U0001f680", "deploy_~57fdf98ca29cf942b2d62901", "57fdf98ca29cf942b2d62901"),
    ],
)
def test_the_mapping_is_pinned_so_that_releases_exclude_each_other(hook, server, typed, on_server, key):
    with hook.lock(typed):
        holder = hook.get_first("SELECT CONNECTION_ID()")[0]
        assert owner(server, on_server) == holder
        assert owner(server, f"mysqllock:{key}:work") not in (None, holder)


def test_member_markers_and_run_tags_are_pinned(hook, server):
    key = parse_name("billing.task.refresh").key
    assert MEMBER_MARKERS == 32
    assert run_badge_prefix("dag\nrun\n0.5") == "mysqllock:run:b547894f197525eeb81a6716:"
    for slot in (0, 31):
        with server.connect() as member:
            member.cursor().execute(f"SELECT GET_LOCK('mysqllock:{key}:{slot}', 0)")
            assert hook.acquire("billing.task.refresh") is False


def test_the_locking_order_is_pinned():
    assert [name.text for name in parse_names(["a", "b", "c", "d"])] == ["d", "c", "b", "a"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Billing", "bILLING"),
        ("  billing\n", "billing"),
        ("caf\u00e9", "cafe\u0301"),
        ("\u00c9T\u00c9", "\u00e9t\u00e9"),
        ("X" * 100, "x" * 100),
        ("Deploy \U0001f680", "deploy \U0001f680"),
        ("\u8acb" * 64, "\u8acb" * 64),
        (42, "42"),
        ("it's \\ 100% `odd`", "it's \\ 100% `odd`"),
    ],
)
def test_spellings_and_charsets_of_one_name_exclude_each_other(hook, server, make_conn, one, other):
    latin = make_conn(server, charset="latin1")
    with hook.lock(one), MySqlLockHook(latin, init_command="SET sql_mode='NO_BACKSLASH_ESCAPES,ANSI'") as second:
        assert second.acquire(other) is False


@pytest.mark.parametrize(("one", "other"), [("x" * 64 + "a", "x" * 64 + "b"), ("\U0001f680", "\U0001f6f8"), ("e", "é")])
def test_different_names_do_not(hook, conn_id, one, other):
    with hook.lock(one), MySqlLockHook(conn_id) as second:
        assert second.acquire(other)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("", "empty"),
        ("  ", "empty"),
        (None, "must be text"),
        (True, "must be text"),
        (b"bytes", "must be text"),
        ("a\0b", "NUL"),
        ("\udc80", "not valid Unicode"),
        ("x" * 1001, "1000 characters"),
        ([], "1 to 1000 names"),
        (list(range(1001)), "1 to 1000 names"),
        (["a", None], "must be text"),
        ("['a', 'b']", "list rendered as text"),
        (enum.Enum("Locks", {"A": "billing"}, type=str).A, "Pass its .value"),
    ],
)
def test_a_bad_name_is_refused_with_its_cause(name, cause):
    with pytest.raises(ValueError, match=cause):
        parse_names(name)


def test_messages_show_both_forms_of_a_mapped_name():
    assert re.fullmatch(r"'go \U0001f680' \(on the server: 'go_~[0-9a-f]{24}'\)", str(parse_name("go \U0001f680")))


def test_any_text_is_a_name_that_the_server_takes_unchanged(hook, server):
    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=80))
    def check(text):
        with hook.lock(f"n{text}"):
            assert owner(server, parse_name(f"n{text}").server) == hook._session().main_id

    check()
