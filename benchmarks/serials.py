"""How fast serial numbers are issued: against other recipes, and as the table grows.

python -m benchmarks.serials [--durable] [--only rates|growth] [--seconds 0.8] [--rounds 5]
"""

import argparse
import logging
import multiprocessing
import os
import random
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from datetime import date

import pymysql
from pymysql.constants import ER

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
SIZES = {"small": 10_123, "large": scale(1_012_345, 23_456)}  # A round number would be found in fewer steps.


def create_table(server, table):
    server.sql(
        f"CREATE TABLE {table} (id BIGINT AUTO_INCREMENT PRIMARY KEY, no VARCHAR(32) NOT NULL UNIQUE, "
        "customer VARCHAR(32) NOT NULL)"
    )


def open_hook(server, port=None):
    os.environ["AIRFLOW_CONN_BENCHMARK"] = server.connection_json(port=port)
    return MySqlLockHook("benchmark")


def serial_numbers(table, counter_table, padding):
    pattern = f"BATCH-{{date:%Y%m}}-{{n:0{padding}d}}"
    return SerialNumbers(table=table, column="no", pattern=pattern, counter_table=counter_table)


# A recipe takes (server, port, table) and returns a function that commits rows and says how many. All pad to
# eight digits, since the plain recipe jams when its numbers widen.


def for_update(server, port, table):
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


def django_sequences(server, port, table):
    from django.db import connection, transaction
    from sequences import get_next_value

    connection.settings_dict.update(HOST=server.host, PORT=port, PASSWORD=server.passwords["app"])

    def write():
        with transaction.atomic(), connection.cursor() as cursor:
            number = f"{PREFIX}{get_next_value(table):08d}"
            cursor.execute(f"INSERT INTO {table} (no, customer) VALUES (%s, %s)", (number, "acme"))
        return 1

    return write


def ours(counter_table, count=1):
    def recipe(server, port, table):
        hook, serials = open_hook(server, port), serial_numbers(table, counter_table, 8)
        if count == 1:
            return lambda: bool(serials.insert(hook, ROW, date=DAY))
        return lambda: len(serials.insert_many(hook, [ROW] * count, date=DAY))

    return recipe


RECIPES = {
    "FOR UPDATE with retries": for_update,
    "django-sequences": django_sequences,
    "default `insert`": ours(None),
    "counter `insert`": ours("counters"),
    "counter `insert_many` of 100": ours("counters", 100),
}


def writer(server, port, tables, pipe):
    writes = {name: recipe(server, port, tables[name]) for name, recipe in RECIPES.items()}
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
    for table in tables.values():
        create_table(server, table)
    with open_hook(server) as hook:
        hook.get_conn()  # Airflow imports much on first use: once here, not in every writer.
    context = multiprocessing.get_context("fork")
    measured, pipes = defaultdict(list), []
    with ExitStack() as stack:
        for _ in range(WRITERS):
            pipe, theirs = context.Pipe()
            process = context.Process(target=writer, args=(server, port, tables, theirs))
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
        ((count, largest),) = server.sql(f"SELECT COUNT(*), MAX(no) FROM {table}")
        assert largest == f"{PREFIX}{count:08d}", f"{table} has a gap"
    return {name: statistics.median(values) for name, values in measured.items()}


def rate_rows(server, seconds, rounds):
    server.sql("CREATE TABLE sequences_sequence (name VARCHAR(100) PRIMARY KEY, last BIGINT UNSIGNED NOT NULL)")
    with FaultyNetwork(server, delay=0.002) as network:
        for label, port in (("loopback", server.port), ("2 ms", network.port)):
            measured = rates(server, port, seconds, rounds).values()
            plain, django, _, counter, many = measured
            ratios = (counter / plain, counter / django, many / counter)
            yield [server.flavor, label, *(f"{rate:,.0f}" for rate in measured), *(f"{r:.1f}x" for r in ratios)]


def fill(server, table, rows):
    """One series, far past its padding of four digits: the hardest case for finding the largest."""
    create_table(server, table)
    side = " UNION ALL ".join(f"SELECT {d} d" for d in range(101))
    server.sql(
        f"INSERT INTO {table} (no, customer) SELECT CONCAT('{PREFIX}', LPAD(n, GREATEST(4, LENGTH(n)), 0)), 'acme' "
        f"FROM (SELECT 1 + a.d + 101 * b.d + 101 * 101 * c.d n FROM ({side}) a, ({side}) b, ({side}) c) numbers "
        f"WHERE n <= {rows} ORDER BY n"
    )


def growth_rows(server):
    for table, rows in SIZES.items():
        fill(server, table, rows)
    for source, counter_table in (("default", None), ("counter", "counters")):
        times = defaultdict(list)
        for _ in range(scale(15, 2)):
            for table in SIZES:
                with closing(open_hook(server)) as hook:
                    hook.get_conn()
                    serials = serial_numbers(table, counter_table, 4)
                    for call in ["first of a session"] + 5 * ["later"]:
                        start = time.perf_counter()
                        serials.insert(hook, ROW, date=DAY)
                        times[call, table].append(1000 * (time.perf_counter() - start))
        for call in ("first of a session", "later"):
            yield [server.flavor, source, call, *(f"{statistics.median(times[call, t]):.2f}" for t in SIZES)]
        if counter_table:
            seeding = (f"{times['first of a session', table][0]:.2f}" for table in SIZES)
            yield [server.flavor, source, "first ever, which reads the series", *seeding]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--durable", action="store_true", help="flush each commit to disk")
    parser.add_argument("--only", choices=["rates", "growth"])
    parser.add_argument("--seconds", type=float, default=scale(0.8, 0.2), help="the length of a round")
    parser.add_argument("--rounds", type=int, default=scale(5, 1))
    args = parser.parse_args()
    logging.disable(logging.INFO)
    set_up_django("sequences")
    rate_table, growth_table = [], []
    for start_server in (servers.mysql, servers.mariadb):
        with start_server(tls=False, durable=args.durable) as server:
            if args.only != "growth":
                rate_table += rate_rows(server, args.seconds, args.rounds)
            if args.only != "rates":
                growth_table += growth_rows(server)
    if rate_table:
        print_table(
            f"Rows a second from {WRITERS} processes in one series; commits {'' if args.durable else 'not '}flushed",
            ["Server", "Round trip", *RECIPES, "Counter / FOR UPDATE", "Counter / django", "Many / one"],
            rate_table,
        )
    if growth_table:
        print_table(
            "Milliseconds for one number, by the rows in its series",
            ["Server", "Source", "Number", *(f"{rows:,} rows" for rows in SIZES.values())],
            growth_table,
        )


if __name__ == "__main__":
    main()
