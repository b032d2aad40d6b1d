"""Patterns, dates and arguments, which need no server."""

import copy
import pickle
from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pendulum
import pytest

from airflow_provider_mysqllock._serials.rows import MAX_ROWS, MAX_SERIES
from airflow_provider_mysqllock.serials import SerialNumbers


def serials(pattern="B-{n}", **options):
    return SerialNumbers(**{"table": "t", "column": "no", "pattern": pattern} | options)


def first(pattern, day=None, row=None, **options):
    return serials(pattern, **options)._pattern.series(day, row or {}).number(1)


@pytest.mark.parametrize(
    ("pattern", "row", "number"),
    [
        (" B-{date:%Y%m}-{n:04d}\n", {}, "B-202604-0001"),
        ("{N:03}/{ Date }", {}, "001/2026-04-30"),
        ("{date:%y%m}{n}", {}, "26041"),
        ("{{{n}}}", {}, "{1}"),
        ("{Kind}{n:02d}", {"kind": " INV "}, "INV01"),
        ("{kind:.2}-{n}", {"kind": "INV"}, "IN-1"),
        ("{branch:03d}{n:02d}", {"branch": 7}, "00701"),
        ("{branch:03}{n:02d}", {"branch": " 7"}, "00701"),
        ("{shipped:%Y}-{n}", {"shipped": date(2025, 1, 1)}, "2025-1"),
    ],
)
def test_a_pattern_is_a_format_string(pattern, row, number):
    assert first(pattern, date(2026, 4, 30), row) == number


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("B-", "exactly once"),
        ("{n}-{n}", "exactly once"),
        ("B-{n", "expected '}'"),
        ("B-{}", "a field must be"),
        ("{date.year}-{n}", "a field must be"),
        ("{n!r}", "a field must be"),
        ("{n:x}", "only a padding"),
        ("{n:4d}", "only a padding"),
        ("{n:019d}", "only a padding"),
        ("{date:YYYYMM}-{n}", "strftime"),
        ("{date:%Q}-{n}", "strftime"),
        ("{kind:>999999999}-{n}", "takes a padding"),
    ],
)
def test_a_bad_pattern_is_refused_at_once_with_a_good_one(pattern, cause):
    with pytest.raises(ValueError, match=f"Bad pattern.*{cause}.*A good one is"):
        serials(pattern)


@pytest.mark.parametrize(
    "day",
    [
        date(2026, 4, 30),
        datetime(2026, 4, 30, 23, 59),
        datetime(2026, 5, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")),
        pendulum.date(2026, 4, 30),
        pendulum.datetime(2026, 5, 1, 1, tz="Asia/Tokyo"),
        " 2026-04-30 ",
        "20260430",
        "2026-05-01T01:00:00+09:00",
    ],
)
def test_every_kind_of_date_gives_the_same_number(day):
    assert first("{date}-{n}", day) == "2026-04-30-1"


@pytest.mark.parametrize("timezone", ["Asia/Tokyo", " asia/tokyo ", ZoneInfo("Asia/Tokyo")])
def test_only_an_aware_datetime_is_converted_to_the_stated_zone(timezone):
    evening = datetime(2026, 4, 30, 20)
    assert first("{date:%m}-{n}", evening, timezone=timezone) == "04-1"
    assert first("{date:%m}-{n}", evening.replace(tzinfo=UTC), timezone=timezone) == "05-1"
    assert first("{date:%m}-{n}", pendulum.instance(evening), timezone=timezone) == "05-1"


@pytest.mark.parametrize(
    ("pattern", "day", "row", "message"),
    [
        ("{date}-{n}", None, {}, "needs a date: pass date="),
        ("{date}-{n}", " ", {}, "needs a date: pass date="),
        ("{date}-{n}", "04/05/2026", {}, "date must be a date"),
        ("{date}-{n}", 1777507200, {}, "date must be a date"),
        ("{kind}-{n}", None, {}, "a value for 'kind'"),
        ("{kind}-{n}", None, {"kind": 1.5}, "text or a whole number"),
        ("{kind:02d}-{n}", None, {"kind": "x"}, "a whole number"),
        ("{branch}{n}", None, {"branch": 12}, "two series could mix"),
        ("{branch}0{n}", None, {"branch": "A1"}, "two series could mix"),
        ("{n}{branch}", None, {"branch": "1A"}, "two series could mix"),
        ("{branch:02d}{n}", None, {"branch": 123}, "two series could mix"),
        ("{date:%Y%-m}{n}", date(2026, 1, 1), {}, "two series could mix"),
        ("{n}", None, {"NO": "B-1"}, "where its number goes"),
        ("{n}", None, {"ref": 1, "REF": 2}, "one column twice"),
        ("{n}", None, ("acme",), "must be a dict"),
        ("{n}", None, {}, "needs a MySqlLockHook"),
    ],
)
def test_bad_input_is_refused_before_any_connection(pattern, day, row, message):
    with pytest.raises(ValueError, match=message):
        serials(pattern).insert(None, row, date=day)


@pytest.mark.parametrize("option", ["table", "column", "counter_table", "scope", "start", "timezone", "timeout"])
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"^{option} must"):
        serials(**{option: " "})


@pytest.mark.parametrize("start", [0, -1, 1.5, True, None, 10**18])
def test_a_bad_start_is_refused(start):
    with pytest.raises(ValueError, match="start must be a whole number from 1"):
        serials(start=start)


@pytest.mark.parametrize("number", ["INV-26-0457", "INV-2026", "INV-2026-04x7", "CN-2026-0457", 457, " ", {"x": 1}])
def test_a_number_to_continue_after_must_fit_the_pattern(number):
    with pytest.raises(ValueError, match="continue_after"):
        serials("INV-{date:%Y}-{n:04d}", continue_after=[number])


@pytest.mark.parametrize(
    "pattern", ["{date:%b %-d.%y}/{n}", "{kind}{branch:03d}.{n:04d}({date})", "É{date:%G-W%V}-{n}"]
)
def test_every_number_of_a_pattern_can_be_continued(pattern):
    number = first(pattern, date(2026, 4, 3), {"kind": "x-1", "branch": 7})
    assert serials(pattern, continue_after=number)._options.earlier[0].number == number


@pytest.mark.parametrize(
    ("row", "fields", "message"),
    [({}, {"fy": 1, "fx": 1}, "fields has 'fx'"), ({"fy": 1}, {"fy": 2}, "different values"), ({}, "fy", "a dict")],
)
def test_bad_fields_are_refused(row, fields, message):
    with pytest.raises(ValueError, match=message):
        serials("{fy}-{n}").insert(None, row, fields=fields)


def test_a_call_past_the_limits_is_refused():
    with pytest.raises(ValueError, match="up to 100,000 rows"):
        serials().insert_many(None, ({} for _ in range(1000 * MAX_ROWS)))
    with pytest.raises(ValueError, match="up to 1,000 series"):
        serials("{kind}-{n}").insert_many(None, [{"kind": kind} for kind in range(MAX_SERIES + 1)])
    with pytest.raises(ValueError, match="For one row, call insert"):
        serials().insert_many(None, {"ref": 1})


def test_it_can_be_copied_and_pickled_with_a_task():
    original = serials("{date:%m}-{n}", timezone="Asia/Tokyo")
    for clone in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        assert clone._pattern.series("2026-04-30T20:00Z", {}).number(1) == "05-1"
