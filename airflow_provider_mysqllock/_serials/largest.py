"""Find the largest number of a series in the business table.

The index is in text order, where 9999 comes after 10000, among other series and odd rows. So the largest is not
simply its last entry, and reading every entry would cost more as the table grows.
"""

import re

from airflow_provider_mysqllock._serials.pattern import MAX_DIGITS, Series
from airflow_provider_mysqllock._serials.sql import Link
from airflow_provider_mysqllock._serials.table import Table

_WINDOW = 100
"""Index entries that one look reads in each place."""
_FIRST_WINDOW = 10_000
"""For a look with no hint. It covers the whole of most series."""
_CHASES = 10
_DIGITS = re.compile(f"[0-9]{{1,{MAX_DIGITS}}}")


class Search:
    def __init__(self, link: Link, table: Table, series: Series) -> None:
        self._link = link
        self._table = table
        self._series = series
        column = table.column
        prefix, suffix = (re.sub("[!%_]", r"!\g<0>", text) for text in (series.prefix, series.suffix))
        self._fits = f"RTRIM({column}) LIKE {link.text(f'{prefix}_%{suffix}')} ESCAPE '!'"
        self._starts = f"{column} LIKE {link.text(f'{prefix}%')} ESCAPE '!'"
        around = len(series.prefix) + len(series.suffix)
        self._digits = f"SUBSTRING({column},{len(series.prefix) + 1},CHAR_LENGTH(RTRIM({column}))-{around})"

    def lock_end(self) -> int:
        """The usual recipe's locking read, so that we and a program that uses it wait for each other.

        Returns the number that it read, as a hint for :meth:`climb`, or 0 for an odd row.
        """
        read = f"{self._end(1)} FOR UPDATE"
        # Under READ COMMITTED, a read that had to wait gets a row that is no longer the last, and the other
        # program would run on ahead of us for ever. The second read gets there before its next request does.
        for _ in range(_CHASES):
            first, second = self._link.results(read, read)
            if first.rows == second.rows:
                break
        text = str(second.rows[0][0]) if second.rows else ""
        n = int(digits[0]) if (digits := _DIGITS.match(text, len(self._series.prefix))) else 0
        return n if self._series.number(n).upper() == text.upper() else 0

    def scan(self) -> int:
        """Read every row that starts like the series."""
        return self._largest_in(f"{self._table.by_number} WHERE {self._starts}")

    def climb(self, hint: int = 0) -> int:
        """Step up from number to larger number, with at most one look for each digit.

        It can miss only a number that lies behind a gap and far from the index's end, as a widened one may.

        :param hint: where to look first. A wrong one costs only time.
        """
        found = self._look_around(hint)
        if not found:
            return self.scan()
        while found != hint:
            hint = found
            found = max(hint, self._look_around(hint))
        return found

    def _look_around(self, n: int) -> int:
        table = self._table
        digits = max(len(str(n)), self._series.padding)
        steps = {n + step * 10**power for power in range(digits) for step in range(10)}
        selects = [
            self._end(_WINDOW if n else _FIRST_WINDOW),
            *(
                f"SELECT {table.column} FROM {self._range(str(start).zfill(self._series.padding))} "
                f"ORDER BY {table.column} LIMIT {_WINDOW}"
                for start in {n + 1, 10**digits}
            ),
            f"SELECT {table.column} FROM {table.by_number} "
            f"WHERE {table.column} IN ({','.join(map(self._link.text, self._series.numbers(steps)))})",
        ]
        return self._largest_in(f"(({') UNION ALL ('.join(selects)})) seen")

    def _end(self, entries: int) -> str:
        return f"SELECT {self._table.column} FROM {self._range()} ORDER BY {self._table.column} DESC LIMIT {entries}"

    def _range(self, start: str = "0") -> str:
        """The entries that go on with a digit after the prefix. Collations agree on nothing but the digits' order."""
        low, high = (self._link.text(self._series.prefix + digits) for digits in (start, "9" * (MAX_DIGITS + 1)))
        return f"{self._table.by_number} WHERE {self._table.column} BETWEEN {low} AND {high}"

    def _number_sql(self) -> str:
        """A row's number, or 0 if it is not of the series."""
        digits = self._digits
        return (
            f"IF({self._fits} AND CHAR_LENGTH({digits})<={MAX_DIGITS} AND {digits} NOT REGEXP '[^0-9]',"
            f"CAST({digits} AS UNSIGNED),0)"
        )

    def _largest_in(self, rows: str) -> int:
        return int(self._link.run(f"SELECT MAX({self._number_sql()}) FROM {rows} LIMIT 1")[0][0] or 0)
