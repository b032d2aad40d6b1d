"""Pieces of SQL text: names, and statements of a bounded size."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

STATEMENT_SIZE = 250_000
"""Characters of values in one statement: well below any usual max_allowed_packet."""

# Without a LIMIT of its own, a SELECT obeys the session's sql_select_limit.
ALL = "LIMIT 1000000"


def parse_identifier(option: str, value: object) -> str:
    text = value.strip() if isinstance(value, str) else ""
    if len(text) > 2 and text[0] == text[-1] == "`":
        text = text[1:-1].replace("``", "`")
    if not re.fullmatch("[^\0]{1,64}", text):
        raise ValueError(f"{option} must be a name of 1 to 64 characters, not {value!r:.80}.")
    return text


def parse_columns(option: str, value: Iterable[str] | None) -> tuple[str, ...]:
    """One name or several, in lower case and sorted."""
    names = value if isinstance(value, Iterable) and not isinstance(value, str) else [value] if value else []
    return tuple(sorted({parse_identifier(option, name).lower() for name in names}))


def quote(identifier: str) -> str:
    return "`" + identifier.replace("`", "``") + "`"


class TableName(NamedTuple):
    schema: str | None
    name: str

    @classmethod
    def parse(cls, option: str, value: object) -> Self:
        if isinstance(value, str) and "." in value:
            schema, name = value.split(".", 1)
            return cls(parse_identifier(option, schema), parse_identifier(option, name))
        return cls(None, parse_identifier(option, value))

    def __str__(self) -> str:
        return ".".join(quote(part) for part in self if part)


def chunks(pieces: Sequence[str], limit: int = STATEMENT_SIZE) -> Iterator[Sequence[str]]:
    start = size = 0
    for index, piece in enumerate(pieces):
        if size and size + len(piece) > limit:
            yield pieces[start:index]
            start, size = index, 0
        size += len(piece)
    if size:
        yield pieces[start:]
