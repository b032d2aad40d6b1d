"""The commands of ``airflow mysqllock``."""

from collections.abc import Sequence
from typing import Any

from airflow.cli.simple_table import AirflowConsole

FOR_PEOPLE = ("table", "plain")


def print_rows(rows: Sequence[dict[str, Any]], output: str) -> None:
    if output in FOR_PEOPLE:
        rows = [{column: printable(value) for column, value in row.items()} for row in rows]
    # With markup on, the console would take a lock named "[red]" for a colour.
    AirflowConsole(markup=False, emoji=False).print_as(rows, output)


def printable(value: object) -> str:
    """Anyone can name a lock, and a name must not steer the terminal."""
    text = ", ".join(value) if isinstance(value, list) else "" if value is None else str(value)
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
