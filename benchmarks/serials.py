"""How fast serial numbers are issued: against other recipes, and as the table grows.

python -m benchmarks.serials [--unflushed] [--only rates|growth] [--seconds 0.4] [--rounds 5]
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import re
import statistics
import time
import uuid
from collections import defaultdict
from contextlib import ExitStack, closing
from datetime import date
from functools import partial
from unittest import mock

import pymysql
from pymysql.constants import CLIENT, ER

from airflow_provider_mysqllock._core.mysql.transactions import Handle
from airflow_provider_mysqllock.hooks import MySqlLockHook
from airflow_provider_mysqllock.serials import SerialNumbers
from benchmarks._libraries import set_up_django
from benchmarks._measure import interleave, print_table, scale
from devstack import servers
from devstack.network import FaultyNetwork

WRITERS = 16
DAY = date(2026, 4, 1)
PREFIX = "BATCH-202604-"
ROW = {"customer": "acme"}
DRAFTS_A_SECOND = 20_000  # More than any server here can number.
LABELS = {"mysql": "MySQL", "mariadb": "MariaDB"}
SOURCES = {"Default": None, "Counter": "counters"}
SIZES = {"small": 10_123, "large": scale(1_012_345, 23_456)}  # A round number would be found in fewer steps.


def create_table(server, table, *, once_per=False):
    server.sql(
        f"CREATE TABLE {table} (id BIGINT AUTO_INCREMENT PRIMARY KEY, no VARCHAR(32) UNIQUE, "
        f"customer VARCHAR(32) NOT NULL{', ref VARCHAR(32), INDEX (ref)' if once_per else ''})"
    )


def fill(server, table, rows, number_sql):
    side = " UNION ALL ".join(f"SELECT {d} d" for d in range(101))
    server.sql(
        f"INSERT INTO {table} (no, customer) SELECT {number_sql}, 'BATCH' "
        f"FROM (SELECT 1 + a.d + 101 * b.d + 101 * 101 * c.d n FROM ({side}) a, ({side}) b, ({side}) c) numbers "
        f"WHERE n <= {rows} ORDER BY n"
    )


def open_hook(server, port=None):
    os.environ["AIRFLOW_CONN_BENCHMARK"] = server.connection_json(port=port)
    return MySqlLockHook("benchmark")


def serial_numbers(table, counter_table, padding, start="BATCH"):
    pattern = f"{start}-{{date:%Y%m}}-{{n:0{padding}d}}"
    return SerialNumbers(table=table, column="no", pattern=pattern, counter_table=counter_table)


# A recipe takes (server, port, table, the writer's index) and returns a function that commits rows and says how
# many. All pad to eight digits, since the plain recipe jams when its numbers widen.


def for_update(server, port, table, index):
    connection = server.connect(user="app", port=port, autocommit=False)
    cursor = connection.cursor()

    def write():
        pause = 0.002
        while True:
            try:
                cursor.execute(f"SELECT no FROM {table} WHERE no LIKE '{PREFIX}%' ORDER BY no DESC LIMIT 1 FOR UPDATE")
                n = int(row[0].removeprefix(PREFIX)) if (row := cursor.fetchone()) else 0
                cursor.execute(f"INSERT INTO {table} (no, customer) VALUES (%s, %s)", (f"{PREFIX}{n + 1:08d}", "acme"))
                connection.commit()
                return 1
            except pymysql.Error as error:
                if error.args[0] not in (ER.LOCK_DEADLOCK, ER.DUP_ENTRY):
                    raise
                connection.rollback()
                time.sleep(random.uniform(0, pause))  # The same back-off as SerialNumbers'.
                pause = min(2 * pause, 0.1)

    return write


def django_sequences(server, port, table, index):
    from django.db import connection, transaction
    from sequences import get_next_value

    connection.settings_dict.update(HOST=server.host, PORT=port, PASSWORD=server.passwords["app"])

    def write():
        with transaction.atomic(), connection.cursor() as cursor:
            number = f"{PREFIX}{get_next_value(table):08d}"
            cursor.execute(f"INSERT INTO {table} (no, customer) VALUES (%s, %s)", (number, "acme"))
        return 1

    return write


def sender(server, port):
    """A function that sends several statements through bare PyMySQL, and counts that as one row."""
    cursor = server.connect(user="app", port=port, autocommit=False, client_flag=CLIENT.MULTI_STATEMENTS).cursor()

    def send(request):
        cursor.execute(request)
        while cursor.nextset():
            pass
        return 1

    return send


def least_with_a_named_lock(server, port, table, index):
    """One request under a named lock, with none of this package's checks."""
    request = (
        f"DO GET_LOCK('{table}',60);SELECT COALESCE(MAX(no),'') INTO @last FROM {table};"
        f"INSERT INTO {table} (no, customer) VALUES (CONCAT('{PREFIX}',LPAD(CONCAT(0,RIGHT(@last,8))+1,8,0)),'acme');"
        f"COMMIT;DO RELEASE_LOCK('{table}')"
    )
    return partial(sender(server, port), request)


def ready_made(counter_table):
    """The floor of `once_per`: this package's own request, recorded once, and then sent with none of its Python."""

    def recipe(server, port, table, index):
        ours, requests = insert(counter_table, once_per=["ref"])(server, port, table, index), []
        while len(requests) != 1:  # A session's first number takes several.
            with mock.patch.object(Handle, "query", autospec=True, side_effect=Handle.query) as query:
                ours()
            requests = [call.args[1] for call in query.call_args_list]
        parts, send, steps = re.split(rf"'{index}\.\d+'", requests[0]), sender(server, port), itertools.count()
        return lambda: send(f"'again.{index}.{next(steps)}'".join(parts))

    return recipe


def insert(counter_table, *, count=1, once_per=None):
    def recipe(server, port, table, index):
        hook, serials, steps = open_hook(server, port), serial_numbers(table, counter_table, 8), itertools.count()

        def write():
            row = ROW | {"ref": f"{index}.{next(steps)}"} if once_per else ROW
            return len(serials.insert_many(hook, [row] * count, date=DAY, once_per=once_per))

        return write

    return recipe


def assign(counter_table, start="BATCH"):
    def recipe(server, port, table, index):
        hook, serials = open_hook(server, port), serial_numbers(table, counter_table, 8, start)
        ids = itertools.count(index + 1, WRITERS)
        return lambda: bool(serials.assign(hook, {"id": next(ids)}, date=DAY))

    return recipe


PLAIN = "`FOR UPDATE` with retries"
RECIPES = {
    PLAIN: for_update,
    "django-sequences": django_sequences,
    "A bare request under a named lock": least_with_a_named_lock,
    "Default `insert`": insert(None),
    "Default `insert`, `once_per`": insert(None, once_per=["ref"]),
    "Default `once_per`, ready-made": ready_made(None),
    "Default `assign`": assign(None),
    "Default `assign`, a column in the pattern": assign(None, "{customer}"),
    "Counter `insert`": insert("counters"),
    "Counter `insert`, `once_per`": insert("counters", once_per=["ref"]),
    "Counter `once_per`, ready-made": ready_made("counters"),
    "Counter `assign`": assign("counters"),
    "Counter `insert_many` of 100": insert("counters", count=100),
}


def writer(server, port, tables, index, pipe):
    writes = {name: recipe(server, port, tables[name], index) for name, recipe in RECIPES.items()}
    for write in writes.values():
        write()
    pipe.send(None)
    while order := pipe.recv():
        name, start, end = order
        time.sleep(max(0, start - time.monotonic()))
        rows = 0
        while (written := writes[name]()) and time.monotonic() < end:
            rows += written
        pipe.send(rows)


def rates(server, port, seconds, rounds):
    """Each recipe's median rows a second. The rounds are interleaved, so that other load weighs on all alike."""
    tables = {name: f"rate_{port}_{index}" for index, name in enumerate(RECIPES)}
    for name, table in tables.items():
        create_table(server, table, once_per="once_per" in name)
        if "assign" in name:
            fill(server, table, int(DRAFTS_A_SECOND * seconds * rounds), "NULL")
    with open_hook(server) as hook:
        hook.get_conn()  # Airflow imports much on first use: once here, not in every writer.
    context = multiprocessing.get_context("fork")
    measured, pipes = defaultdict(list), []
    with ExitStack() as stack:
        for index in range(WRITERS):
            pipe, theirs = context.Pipe()
            process = context.Process(target=writer, args=(server, port, tables, index, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(pipe)
        for pipe in pipes:
            pipe.recv()
        for name in interleave(list(RECIPES), rounds):
            start = time.monotonic() + 0.02
            for pipe in pipes:
                pipe.send((name, start, start + seconds))
            measured[name].append(sum(pipe.recv() for pipe in pipes) / seconds)
    for table in tables.values():
        ((count, largest),) = server.sql(f"SELECT COUNT(no), MAX(no) FROM {table}")
        assert largest == f"{PREFIX}{count:08d}", f"{table} has a gap"
    return {name: statistics.median(values) for name, values in measured.items()}


def rate_columns(server, seconds, rounds):
    server.sql("CREATE TABLE sequences_sequence (name VARCHAR(100) PRIMARY KEY, last BIGINT UNSIGNED NOT NULL)")
    with FaultyNetwork(server, delay=0.002) as network:
        for label, port in (("loopback", server.port), ("2 ms", network.port)):
            measured = rates(server, port, seconds, rounds)
            cells = [f"{rate:,.0f} ({rate / measured[PLAIN]:.1f}x)" for rate in measured.values()]
            yield f"{LABELS[server.flavor]}, {label}", cells


def timed_insert(serials, hook, once_per=None):
    row = ROW | {"ref": uuid.uuid4().hex} if once_per else ROW
    start = time.perf_counter()
    serials.insert(hook, row, date=DAY, once_per=once_per)
    return 1000 * (time.perf_counter() - start)


def growth_rows(server):
    """One series, far past its padding of four digits: the hardest case for finding the largest."""
    for table, rows in SIZES.items():
        create_table(server, table)
        fill(server, table, rows, f"CONCAT('{PREFIX}', LPAD(n, GREATEST(4, LENGTH(n)), 0))")
    for source, counter_table in SOURCES.items():
        times = defaultdict(list)
        for table in interleave(list(SIZES), scale(15, 2)):
            with closing(open_hook(server)) as hook:
                hook.get_conn()
                for call in ["The first of a session"] + 5 * ["A later one"]:
                    times[call, table].append(timed_insert(serial_numbers(table, counter_table, 4), hook))
        for call in ("The first of a session", "A later one"):
            yield [LABELS[server.flavor], source, call, *(f"{statistics.median(times[call, t]):.2f}" for t in SIZES)]
        if counter_table:
            seeding = (f"{times['The first of a session', table][0]:.2f}" for table in SIZES)
            yield [LABELS[server.flavor], source, "The first ever, which reads the series", *seeding]


def first_number_rows(server):
    """What the manual's examples do: a new hook, and one number with `once_per`. Connecting is counted."""
    create_table(server, "first", once_per=True)
    with FaultyNetwork(server, delay=0.002) as network:
        ports, times = (server.port, network.port), defaultdict(list)
        for source, port in interleave(list(itertools.product(SOURCES, ports)), scale(15, 2)):
            with closing(open_hook(server, port)) as hook:
                times[source, port].append(timed_insert(serial_numbers("first", SOURCES[source], 4), hook, ["ref"]))
    for source in SOURCES:
        yield [LABELS[server.flavor], source, *(f"{statistics.median(times[source, port]):.0f}" for port in ports)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unflushed", action="store_true", help="do not flush each commit to disk")
    parser.add_argument("--only", choices=["rates", "growth"])
    parser.add_argument("--seconds", type=float, default=scale(0.4, 0.2), help="the length of a round")
    parser.add_argument("--rounds", type=int, default=scale(5, 1))
    args = parser.parse_args()
    logging.disable(logging.INFO)
    set_up_django("sequences")
    columns, first_table, growth_table = {}, [], []
    for start_server in (servers.mysql, servers.mariadb):
        with start_server(tls=False, durable=not args.unflushed) as server:
            if args.only != "growth":
                columns.update(rate_columns(server, args.seconds, args.rounds))
            if args.only != "rates":
                first_table += first_number_rows(server)
                growth_table += growth_rows(server)
    if columns:
        print_table(
            f"Rows a second from {WRITERS} processes in one series; commits {'not ' * args.unflushed}flushed",
            ["Recipe", *columns],
            zip(RECIPES, *columns.values(), strict=True),
        )
    if growth_table:
        print_table(
            "Milliseconds for a task's first number, with `once_per` and connecting",
            ["Server", "Source", "Loopback", "2 ms"],
            first_table,
        )
        print_table(
            "Milliseconds for one number, by the rows in its series",
            ["Server", "Source", "Number", *(f"{rows:,} rows" for rows in SIZES.values())],
            growth_table,
        )


if __name__ == "__main__":
    main()
