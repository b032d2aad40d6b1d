"""Find the largest number of a series in the business table.

The index is in text order, where 9999 comes after 10000, among other series and odd rows. So the largest is not
simply its last entry, and reading every entry would cost more as the table grows.
"""

import re
from collections.abc import Iterable

from airflow_provider_mysqllock._serials.client import Client
from airflow_provider_mysqllock._serials.pattern import MAX_DIGITS, Series
from airflow_provider_mysqllock._serials.sql import chunks
from airflow_provider_mysqllock._serials.table import Table

_WINDOW = 100
"""How many index entries a search reads at each position that it tries."""
_FIRST_WINDOW = 10_000
"""How many entries it reads at the end of the series if it has no hint. That is the whole of most series."""
_STRIDE = 1000
"""How far past a known number :meth:`Search.add_sql` looks, where other entries lie between those of the series."""
_END_READS = 10
"""How many times :meth:`Search.lock_end` tries to get ahead of another program."""
_SHARE = " LOCK IN SHARE MODE"


class Search:
    """Reads of one series in the number's index.

    :param past_snapshot: lock what is read, which also finds rows that are newer than the transaction.
    """

    def __init__(self, client: Client, table: Table, series: Series, *, past_snapshot: bool = False) -> None:
        self._client = client
        self._table = table
        self._series = series
        self._column = table.number_sql
        self._rows = table.rows_sql(client, series)
        self._locking = _SHARE if past_snapshot else ""

    def lock_end(self) -> None:
        """Lock the series' last row as a program with ``SELECT ... FOR UPDATE`` does, so that we take turns with it.

        It locks the gaps beside the series too, which holds up the writers of its neighbours.
        """
        read = f"{self._end(1)} FOR UPDATE"
        # Under READ COMMITTED, a read that had to wait gets a row that is no longer the last, and the other
        # program would run on ahead of us for ever. The second read gets there before its next request does.
        for _ in range(_END_READS):
            first, second = self._client.results(read, read)
            if first.rows == second.rows:
                break

    def scan(self) -> int:
        """The largest number, by a read of every row that has the series' prefix."""
        starts = self._like(self._column, f"{_escape(self._series.prefix)}%")
        return self._largest_in(f"{self._rows}{starts}", self._locking)

    def climb(self, hint: int = 0) -> int:
        """The largest number, by stepping up: one request for each digit, or up to nine under another padding.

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

    def largest_taken(self, numbers: range) -> int:
        """The largest of these numbers that a row has, or 0."""
        places, start = [0], numbers.start - 1
        for chunk in chunks(self._literals(numbers)):
            listed = ",".join(chunk)
            ((place,),) = self._client.run(
                f"SELECT MAX(FIELD({self._column},{listed})) FROM {self._rows}{self._column} IN ({listed}) "
                f"LIMIT 1{_SHARE}"
            )
            places.append(start + place if place else 0)
            start += len(chunk)
        return max(places)

    def add_sql(self, usual: range, count: int, condition: str) -> str:
        """A statement that sets LAST_INSERT_ID() to the largest number plus ``count``, and gives that as its row.

        It gives 0 unless the condition holds and the largest number is in ``usual``, whose numbers are equally wide.
        """
        series, column, text = self._series, self._column, self._client.text
        width = max(series.padding, len(str(usual.start)))
        top = 10**width - 1
        if series.suffix or width > series.padding:
            top = min(top, usual.start + _STRIDE)
        n = f"CAST(SUBSTRING({column},{len(series.prefix) + 1},{width}) AS UNSIGNED)"
        rendered = self._table.number.collated_sql(n.join(around_sql(self._client, series, width)))
        largest = (
            f"SELECT IF({n}<{min(top, usual.stop)},{n}+{count},0) FROM {self._rows}{column} BETWEEN "
            f"{text(series.number(usual.start))} AND {text(series.number(top))} AND {column}={rendered} "
            f"ORDER BY {column} DESC LIMIT 1"
        )
        return f"SELECT LAST_INSERT_ID(IF({condition},IFNULL(({largest}),0),0)) n LIMIT 1"

    def is_free_sql(self, n_sql: str, least: int, width: int) -> tuple[str, dict[str, str]]:
        """A condition: no row has this number with other than ``width`` digits, which the UNIQUE key would allow.

        It comes with the user variables that it reads. They keep it short, since the server parses it while other
        writers wait.

        :param least: the number is at least this.
        """
        before, after = "@mysqllock_prefix", "@mysqllock_suffix"
        affixes = {before: self._series.prefix, after: self._series.suffix}
        variables = {name: self._table.number.collated_sql(self._client.text(text)) for name, text in affixes.items()}
        end = f",{after})" if self._series.suffix else ")"
        texts = ",".join(
            f"CONCAT({before},LPAD({n_sql},{other},0){end}" for other in self._widths(least) if other != width
        )
        return f"NOT EXISTS(SELECT 1 FROM {self._rows}{self._column} IN ({texts}))" if texts else "TRUE", variables

    def _widths(self, n: int) -> range:
        """How many digits this number can have in the column, under any padding."""
        return range(len(str(n)), len(str(self._table.capacity(self._series))) + 1)

    def _look_around(self, n: int) -> int:
        """The largest number at the end of the series' entries, just after ``n``, or a round step past ``n``."""
        series, column, padding = self._series, self._column, self._series.padding
        digits = max(len(str(n)), padding)
        # A writer whose pattern has another padding goes on with the same series, elsewhere in the index.
        repadded = [
            self._client.text(series._replace(padding=width).number(ahead))
            for ahead in (n + 10**power for power in range(len(str(n)) + 1))
            for width in self._widths(ahead)
        ]
        own = self._literals({n + step * 10**power for power in range(digits) for step in range(10)})
        steps = ",".join(dict.fromkeys([*own, *repadded]))
        selects = [
            self._end(_WINDOW if n else _FIRST_WINDOW),
            *(
                f"SELECT {column} FROM {self._range(str(start).zfill(padding))} ORDER BY {column} LIMIT {_WINDOW}"
                for start in {n + 1, 10**digits}
            ),
            # ELT gives our spelling of the row, since an equal one may have another length: 'Maß' and 'Mass'.
            f"SELECT {self._table.number.collated_sql(f'ELT(FIELD({column},{steps}),{steps})')} "
            f"FROM {self._rows}{column} IN ({steps})",
        ]
        return self._largest_in(f"({' UNION ALL '.join(f'({select}{self._locking})' for select in selects)}) seen")

    def _end(self, entries: int) -> str:
        return f"SELECT {self._column} FROM {self._range()} ORDER BY {self._column} DESC LIMIT {entries}"

    def _range(self, start: str = "0") -> str:
        """The entries that have a digit after the prefix. Both bounds are digits, which all collations sort alike."""
        low, high = (self._client.text(self._series.prefix + digits) for digits in (start, "9" * (MAX_DIGITS + 1)))
        return f"{self._rows}{self._column} BETWEEN {low} AND {high}"

    def _largest_in(self, rows: str, locking: str = "") -> int:
        """The largest number in these rows, or 0. Rows of other series are ignored."""
        column, (prefix, suffix, *_) = self._column, self._series
        fits = self._like(f"RTRIM({column})", f"{_escape(prefix)}_%{_escape(suffix)}")
        digits = f"SUBSTRING({column},{len(prefix) + 1},CHAR_LENGTH(RTRIM({column}))-{len(prefix) + len(suffix)})"
        is_number = f"{fits} AND CHAR_LENGTH({digits})<={MAX_DIGITS} AND {digits} NOT REGEXP '[^0-9]'"
        select = f"SELECT MAX(IF({is_number},CAST({digits} AS UNSIGNED),0)) FROM {rows} LIMIT 1{locking}"
        return int(self._client.run(select)[0][0] or 0)

    def _like(self, expression: str, pattern: str) -> str:
        return f"{expression} LIKE {self._client.text(pattern)} ESCAPE '!'"

    def _literals(self, numbers: Iterable[int]) -> list[str]:
        return [self._client.text(self._series.number(n)) for n in numbers]


def around_sql(client: Client, series: Series, width: int) -> tuple[str, str]:
    """The SQL before and after an integer expression that makes it a number's text. A wider one is cut short."""
    return f"CONCAT({client.text(series.prefix)},LPAD(", f",{width},0),{client.text(series.suffix)})"


def _escape(text: str) -> str:
    return re.sub("[!%_]", r"!\g<0>", text)
