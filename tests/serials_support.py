"""A business table of its own for each test of serial numbers."""

import uuid
from datetime import date

import pytest

from airflow_provider_mysqllock.serials import SerialNumbers

APRIL = date(2026, 4, 15)
MAY = "2026-05-01"
PATTERN = "B-{date:%Y%m}-{n:04d}"
COLUMNS = "no VARCHAR(40) UNIQUE, ref VARCHAR(20), kind VARCHAR(20), code INT UNIQUE, note TEXT, INDEX (ref)"
SCOPED = COLUMNS.replace("(40) UNIQUE", "(40)") + ", company INT, UNIQUE (company, no)"


class Ledger:
    """:param source: "default" or "counter"."""

    def __init__(self, server, source, columns=COLUMNS, options=""):
        self.server = server
        self.table = f"ledger_{uuid.uuid4().hex[:12]}"
        self.counters = f"{self.table}_counters" if source == "counter" else None
        server.sql(f"CREATE TABLE {self.table} (id INT AUTO_INCREMENT PRIMARY KEY, {columns}) {options}")

    def serials(self, pattern=PATTERN, **options):
        return SerialNumbers(
            **{"table": self.table, "column": "no", "counter_table": self.counters, "pattern": pattern} | options
        )

    def add(self, *numbers):
        """Write rows as another program would."""
        self.server.sql(f"INSERT INTO {self.table} (no) VALUES {','.join(['(%s)'] * len(numbers))}", numbers)

    def column(self, name="no"):
        return [value for (value,) in self.server.sql(f"SELECT {name} FROM {self.table} ORDER BY id")]


@pytest.fixture(params=["default", "counter"])
def source(request):
    return request.param


@pytest.fixture
def ledger(server, source):
    return Ledger(server, source)


def april(*numbers):
    return [f"B-202604-{n:04d}" for n in numbers]


def someone_waits_for_a_named_lock(server):
    return server.sql("SELECT 1 FROM information_schema.processlist WHERE state='User lock'")


def someone_waits_for_a_row(server):
    return server.sql("SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'")[0][1] != "0"


def holds_a_serial_lock(hook):
    """It releases the hook's locks to count them. One is the session's own."""
    return hook.get_first("SELECT RELEASE_ALL_LOCKS()") != (1,)
