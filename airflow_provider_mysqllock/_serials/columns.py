"""A column of the business table, and when it takes two values for equal."""

import re
from decimal import Decimal
from enum import Enum
from numbers import Integral
from typing import NamedTuple
from uuid import UUID

from airflow_provider_mysqllock._serials.client import Client
from airflow_provider_mysqllock._serials.sql import quote

_INTEGERS = ("tinyint", "smallint", "mediumint", "int", "bigint")
_NUMBERS = (*_INTEGERS, "decimal", "float", "double", "year")
_MOMENTS = ("date", "datetime", "timestamp")
_BYTES = ("binary", "varbinary")

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_MOMENT = re.compile(r"[0-9]{2,4}[-/.]?[0-9]{1,2}[-/.]?[0-9]{1,2}([T ]?[0-9][0-9:.]*(Z|[+-][0-9]{2}:[0-9]{2})?)?")
_TIME = re.compile(r"-?([0-9]+ )?[0-9][0-9:.]*")


class Column(NamedTuple):
    name: str
    type: str
    length: int | None
    charset: str | None
    collation: str | None

    def key_sql(self, client: Client, value: object) -> str:
        """A literal that equals only the stored values that the caller means.

        Left to itself, the server reads as much of a text as makes a number or a date, so '7-retry' would equal 7.
        """
        value = value.value if isinstance(value, Enum) else value
        if self.type in _NUMBERS:
            return f"{self._number(value):f}"
        if isinstance(value, str) and self.type in (*_MOMENTS, "time"):
            value = value.strip()
            if not (_TIME if self.type == "time" else _MOMENT).fullmatch(value):
                raise self._misfit(value)
        literal = client.literal(value)
        # Compared with a number, stored text is read as a number: 7 would match '7a', and 0 nearly everything.
        return literal if self.length is None or isinstance(value, str | bytes) else f"CONCAT({literal})"

    def equals_sql(self, client: Client, value: object) -> str:
        return f"{quote(self.name)}={self.key_sql(client, value)}"

    def collated_sql(self, text_sql: str) -> str:
        """An expression for a text that compares as this column's values do."""
        return f"CONVERT({text_sql} USING {self.charset}) COLLATE {self.collation}" if self.collation else text_sql

    def canonical_sql(self, key_sql: str) -> str:
        """An expression whose bytes are the same for all keys that the column takes for equal."""
        if self.collation:
            return f"HEX(WEIGHT_STRING(RTRIM({self.collated_sql(key_sql)})))"
        if self.type in _MOMENTS:
            return f"CAST({key_sql} AS DATETIME(6))"
        if self.type in (*_INTEGERS, "decimal", *_BYTES):
            return f"HEX(CONCAT({key_sql}))"
        return f"CAST({key_sql} AS UUID)" if self.type == "uuid" else "0"

    @property
    def warns_of_changes(self) -> bool:
        """Whether the server gives a warning whenever it stores another value than the one given."""
        return self.type in (*_INTEGERS, "varchar", "varbinary")

    @property
    def can_scope(self) -> bool:
        return self.type in (*_INTEGERS, *_BYTES, "char", "varchar", "enum", "uuid")

    def scope_value(self, value: object) -> int | str | bytes:
        """The value as the column will keep it."""
        value = value.value if isinstance(value, Enum) else value
        if self.type in _INTEGERS:
            return int(self._number(value))
        if self.type == "uuid":
            return str(UUID(str(value).strip()))
        if not isinstance(value, str | bytes | Integral | UUID) or (self.collation and isinstance(value, bytes)):
            raise self._misfit(value)
        kept: str | bytes = value if isinstance(value, bytes) else str(value).strip()
        if isinstance(kept, str) and self.type in _BYTES:
            kept = kept.encode()
        if len(kept) > (self.length or 0) or (isinstance(kept, str) and "\t" in kept):
            raise self._misfit(value)
        return kept.ljust(self.length or 0, b"\0") if isinstance(kept, bytes) and self.type == "binary" else kept

    def _number(self, value: object) -> Decimal:
        text = str(int(value) if isinstance(value, bool) else value).strip()
        if not _NUMBER.fullmatch(text):
            raise self._misfit(value)
        whole, _, fraction = f"{Decimal(text):f}".partition(".")
        if fraction := fraction.rstrip("0"):
            if self.type in _INTEGERS:
                raise self._misfit(value)
            return Decimal(f"{whole}.{fraction}")
        return Decimal(int(whole))

    def _misfit(self, value: object) -> ValueError:
        size = f"({self.length})" if self.length else ""
        return ValueError(f"Column {self.name!r} is {self.type.upper()}{size}, which cannot hold {value!r:.80}.")
