"""A trace's numbers, times and ids, in the forms that spreadsheets and databases export them.

A form that can be read in two ways is settled by the file's other values, and never guessed.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from typing import Literal

from dateutil import parser as dates  # type: ignore[import-untyped,unused-ignore]

from fairqueue._policy import units

DecimalMark = Literal["point", "comma"]
DateOrder = Literal["dmy", "mdy"]

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_GROUPING = re.compile(r"(?<=\d)[ '\u2019_\xa0\u202f\u2009](?=\d{3}(?!\d))")
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+|\d+)(?:[{point}]\d*)?|[{point}]\d+)"
        r"(?:[eE][+-]?\d{1,3})?"
    )
    for mark, point, group in (("point", ".", ","), ("comma", ",", "."))
}
_CLOCK = re.compile(r"(?:(\d+) days?,? )?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(?:\d{4}|\d{2})(?!\d)")
_DATE = re.compile(r"\d+([./-])\d+\1\d+|\d{8}T|[A-Za-z]{3}.*\d{4}|\d-[A-Za-z]{3}-\d")
# What a spreadsheet would run as a formula, after any apostrophes. A negative id is only a number.
_FORMULA = re.compile(r"'*(?!-\d+\Z)[=+\-@\t\r]")


def write_id(name: str) -> str:
    """An apostrophe makes a spreadsheet take the cell as text."""
    return f"'{name}" if _FORMULA.match(name) else name


def read_id(text: str) -> str:
    return text.removeprefix("'") if _FORMULA.match(text) else text


def _readings(text: str) -> dict[str, Decimal]:
    text = _GROUPING.sub("", text).replace("\u2212", "-")
    plain = {"point": text.replace(",", ""), "comma": text.replace(".", "").replace(",", ".")}
    return {mark: Decimal(plain[mark]) for mark, form in _NUMBERS.items() if form.fullmatch(text)}


def find_decimal_mark(cells: Iterable[str], separator: str) -> DecimalMark | None:
    """The mark of the first value that shows it. Failing that, a plain CSV file has points."""
    has_commas = False
    for cell in cells:
        if "," in cell or "." in cell:
            has_commas = has_commas or "," in cell
            if len(readings := _readings(cell)) == 1:
                return "point" if "point" in readings else "comma"
    return None if has_commas or separator == ";" else "point"


def find_date_order(cells: Iterable[str]) -> DateOrder | None:
    for found in filter(None, map(_DAY_AND_MONTH.match, cells)):
        if int(found[1]) > 12 or found[2] == ".":
            return "dmy"
        if int(found[3]) > 12:
            return "mdy"
    return None


def read_number(text: str, mark: DecimalMark | None) -> Decimal | None:
    """None if the text is no number at all."""
    readings = _readings(text)
    if not readings:
        return None
    if mark is None and len(set(readings.values())) > 1:
        raise ValueError(
            f"{text!r} may be {readings['point']} or {readings['comma']}; "
            "say which with --decimal point or --decimal comma"
        )
    if mark is not None and mark not in readings:
        raise ValueError(f"{text!r} does not fit this file, whose decimal mark is a {mark}")
    return readings[mark] if mark else readings.popitem()[1]


def read_seconds(text: str, mark: DecimalMark | None, unit_s: Decimal) -> Decimal:
    """A number in the column's unit, a time such as 0:01:30, or a duration such as 250ms."""
    if (number := read_number(text, mark)) is not None:
        return number * unit_s
    if found := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (Decimal(p.replace(",", ".")) for p in found.groups("0"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    pointed = re.sub(r"\d[\d.,]*\d", lambda part: str(read_number(part[0], mark)), text)
    try:
        return Decimal(str(units.parse_duration(pointed)))
    except ValueError:
        raise ValueError(f"{text!r} is not a number of seconds, such as 12 or 0.25") from None


def read_timestamp(text: str, order: DateOrder | None) -> Decimal | None:
    """Seconds since the epoch, or None if the text holds no date. With no zone it is UTC."""
    if not _DATE.search(text) or _readings(text):
        return None
    if found := _DAY_AND_MONTH.match(text):
        first, second = int(found[1]), int(found[3])
        if order is None and first != second:
            raise ValueError(
                f"{text!r} may have the day or the month first; "
                "say which with --dates dmy or --dates mdy"
            )
        if (second if order == "dmy" else first) > 12:
            raise ValueError(f"{text!r} does not fit this file, whose dates are in {order} order")
    try:
        with warnings.catch_warnings():
            # It warns of a zone that it does not know, such as CEST, and then ignores it.
            warnings.simplefilter("error", dates.UnknownTimezoneWarning)
            # It reads GMT+2 as POSIX does, as two hours behind, which no export means.
            plain = re.sub(r"(?:GMT|UTC)(?=[+-]\d)", "", text)
            moment = dates.parse(plain, dayfirst=bool(found) and order == "dmy")
        since = moment.replace(tzinfo=moment.tzinfo or timezone.utc) - _EPOCH
    except (ValueError, OverflowError, dates.UnknownTimezoneWarning):
        raise ValueError(f"{text!r} is not a time such as 2026-03-01T09:30:00+01:00") from None
    return Decimal(since // timedelta(microseconds=1)) / 10**6
