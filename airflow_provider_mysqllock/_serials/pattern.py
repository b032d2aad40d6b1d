"""From a pattern, a date and a row to the text around the number."""

import re
import string
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime, tzinfo
from numbers import Integral
from typing import NamedTuple
from uuid import UUID

MAX_LENGTH = 255
MAX_DIGITS = 18
"""What always fits a BIGINT."""

_WHOLE_NUMBER = re.compile(r"(?:0([1-9][0-9]?))?d?")
_DATE_FORMAT = re.compile(r"[^%]*(?:%-?[aAbBCdFGgHIjmMSuUVwWyY%][^%]*)+")
_TEXT_FORMAT = re.compile(r"(?:\.[1-9][0-9]*)?")


class Series(NamedTuple):
    """The numbers that have the same text around their digits, in the same scope."""

    prefix: str
    suffix: str
    padding: int
    scope: tuple[object, ...] = ()
    """The values of the scope's columns."""

    def __str__(self) -> str:
        """Such as ``BATCH-202604-{n}``. Stored in counter tables and hashed into lock names, so it must not change."""
        return "{n}".join(text.replace("{", "{{").replace("}", "}}") for text in (self.prefix, self.suffix))

    def number(self, n: int) -> str:
        return f"{self.prefix}{str(n).zfill(self.padding)}{self.suffix}"

    def upper(self) -> Series:
        """With its ASCII letters in upper case. Collations disagree about other letters."""
        return self._replace(prefix=_upper(self.prefix), suffix=_upper(self.suffix))


def _upper(text: str) -> str:
    return text.encode().upper().decode()


def fold(text: str) -> str:
    """The text without letter case and accents, which is the most that common collations ignore."""
    return "".join(char for char in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(char))


class _Field(NamedTuple):
    name: str
    spec: str


class Pattern:
    def __init__(self, text: object, timezone: tzinfo) -> None:
        if not isinstance(text, str) or len(text) > MAX_LENGTH:
            raise ValueError(f"pattern must be text of up to {MAX_LENGTH} characters, not {text!r:.80}.")
        self.text = text.strip()
        self._timezone = timezone
        try:
            parts = _parse(self.text)
            self._before, self._padding, self._after = _split_at_number(parts)
        except ValueError as error:
            raise ValueError(
                f"Bad pattern {self.text!r}: {error}. A good one is 'BATCH-{{date:%Y%m}}-{{n:04d}}'."
            ) from None
        self.columns = {part.name for part in parts if isinstance(part, _Field)} - {"n", "date"}

    def series(self, day: object, row: Mapping[str, object]) -> Series:
        """:param row: by lower-case column name."""
        before, after = ([self._render(part, day, row) for part in side] for side in (self._before, self._after))
        self._refuse_merging_digits([(text[::-1], fixed) for text, fixed in reversed(before)])
        self._refuse_merging_digits(after)
        prefix, suffix = (unicodedata.normalize("NFC", "".join(text for text, _ in side)) for side in (before, after))
        return Series(prefix, suffix, self._padding)

    def could_give(self, number: str) -> bool:
        """Whether some date and row would give this text, apart from letter case, accents and padding."""
        before, after = ("".join(map(_regex, side)) for side in (self._before, self._after))
        return bool(re.fullmatch(f"{before}[0-9]{{1,{MAX_DIGITS}}}{after}", fold(number)))

    def _render(self, part: str | _Field, day: object, row: Mapping[str, object]) -> tuple[str, bool]:
        """A part's text, and whether all its values are as long."""
        if isinstance(part, str):
            return part, True
        name, spec = part
        value = day if name == "date" else row.get(name)
        text = "" if value is None else str(value).strip()
        if not text and name == "date":
            raise ValueError(
                f"Pattern {self.text!r} needs a date: pass date=. A run that was triggered by hand or by an asset "
                "may have no logical_date; dag_run.run_after is always set."
            )
        if not text:
            raise ValueError(f"Pattern {self.text!r} needs a value for {name!r}, in the row or in fields=.")
        if "%" in spec:
            return self._moment(name, value).strftime(spec), "%-" not in spec
        if spec and (whole := _WHOLE_NUMBER.fullmatch(spec)):
            if not re.fullmatch("[0-9]+", text):
                raise ValueError(f"Pattern {self.text!r} needs a whole number for {name!r}, not {value!r:.80}.")
            text = format(int(text), spec)
            return text, str(len(text)) == whole[1]
        if not isinstance(value, str | Integral | UUID):
            raise ValueError(f"Pattern {self.text!r} needs text or a whole number for {name!r}, not {value!r:.80}.")
        return format(text, spec), False

    def _moment(self, name: str, value: object) -> date:
        if isinstance(value, str):
            with suppress(ValueError):
                value = datetime.fromisoformat(value.strip())
        if not isinstance(value, date):
            raise ValueError(f"{name} must be a date, a datetime or text such as '2026-04-30', not {value!r:.80}.")
        if isinstance(value, datetime) and value.utcoffset() is not None:
            return value.astimezone(self._timezone)
        return value

    def _refuse_merging_digits(self, outwards: list[tuple[str, bool]]) -> None:
        """Refuse digits of varying length beside ``{n}``: number 1 of branch 12 would read as number 21 of branch 1.

        :param outwards: the parts on one side of ``{n}`` as :meth:`_render` gives them, read away from ``{n}``.
        """
        for text, fixed in outwards:
            if text[0].isdigit() and not fixed:
                raise ValueError(
                    f"In pattern {self.text!r}, the digits of a value would run into those of {{n}}, so two series "
                    "could mix. Put a separator between them, or give the value a width that it fits: {branch:03d}."
                )
            if not text.isdigit():
                return


def _regex(part: str | _Field) -> str:
    if isinstance(part, str):
        return re.escape(fold(part))
    if "%" not in part.spec:
        return "[0-9]+" if part.spec and _WHOLE_NUMBER.fullmatch(part.spec) else ".+"
    # The text of a sample date, with any digits and letters in the place of its own.
    sample = re.escape(fold(datetime(2026, 12, 24, 12, 30, 30).strftime(part.spec)))
    return re.sub("[0-9]", "[0-9]?" if "%-" in part.spec else "[0-9]", re.sub("[a-z]+", "[a-z]+", sample))


def _parse(text: str) -> list[str | _Field]:
    parts: list[str | _Field] = []
    for literal, name, spec, conversion in string.Formatter().parse(text):
        if literal:
            parts.append(literal)
        if name is None:
            continue
        name, spec = name.strip().lower(), spec or ""
        if conversion or not name or name.isdigit() or re.search(r"[.\[]", name):
            raise ValueError("a field must be {n}, {date} or a column's name, with no !, . or [")
        if name == "date":
            spec = spec or "%Y-%m-%d"
            if not _DATE_FORMAT.fullmatch(spec):
                raise ValueError("{date} takes strftime codes, such as %Y and %m")
        elif name != "n" and not any(form.fullmatch(spec) for form in (_TEXT_FORMAT, _WHOLE_NUMBER, _DATE_FORMAT)):
            raise ValueError(f"{{{name}}} takes a padding (03d), a length (.3) or strftime codes, not {spec!r}")
        parts.append(_Field(name, spec))
    return parts


def _split_at_number(parts: list[str | _Field]) -> tuple[list[str | _Field], int, list[str | _Field]]:
    found = [(index, part.spec) for index, part in enumerate(parts) if isinstance(part, _Field) and part.name == "n"]
    if len(found) != 1:
        raise ValueError("it must have {n} exactly once")
    index, spec = found[0]
    whole = _WHOLE_NUMBER.fullmatch(spec)
    if not whole or (padding := int(whole[1] or 1)) > MAX_DIGITS:
        raise ValueError(f"{{n}} takes only a padding of up to {MAX_DIGITS} zeros, not {spec!r}")
    return parts[:index], padding, parts[index + 1 :]
