"""A trace: the tasks that a system was given, in the order in which they were sent."""

from __future__ import annotations

import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple, TypeVar

from fairqueue._policy import units
from fairqueue._simulation import cells
from fairqueue._simulation.cells import DateOrder, DecimalMark
from fairqueue._simulation.columns import ColumnNames
from fairqueue._simulation.sheet import Sheet, TraceError, read_sheet

T = TypeVar("T")
DEFAULT_QUEUE = "celery"
# A trace with no dates begins at the start of a month, and so of every quota: 2024-01-01, UTC.
_UNDATED_S = 1_704_067_200
# A number from here on is Unix time. It is a date in 1973, or an offset of three years.
_UNIX_TIME_S = 10**8
_MOST_S = units.MAX_DURATION_S
_DAY_NUMBER = re.compile(r"[45]\d{4}(?:[.,]\d+)?")
_BLANKS = ("", "-", "null", "none", "na", "n/a", "nan", "\\n")
# Fewer, since Nan and Na are names.
_NO_MEMBER = ("NULL", "null", "\\N")


class Task(NamedTuple):
    # Counted from the trace's first task.
    sent_us: int
    tenant: str
    queue: str
    duration_us: int
    cost: float
    # The latest start, counted from when the task was sent.
    deadline_us: int | None
    member: str | None = None


class Trace(NamedTuple):
    tasks: list[Task]
    # The Unix time of the first task, since quotas follow the calendar.
    begins_at_s: int


class _Rows:
    def __init__(self, sheet: Sheet, mark: DecimalMark | None, order: DateOrder | None) -> None:
        numeric = [field for field in sheet.columns if field not in ("tenant", "queue", "member")]
        numbers = (row[field] for _, row in sheet.rows for field in numeric)
        self._mark = mark or cells.find_decimal_mark(numbers, sheet.separator)
        self._order = order or cells.find_date_order(row["arrival"] for _, row in sheet.rows)
        self._columns = sheet.columns
        self._is_dated: bool | None = None

    def task(self, line: int, row: dict[str, str]) -> Task:
        def read(field: str, reader: Callable[[str, str], T]) -> T:
            try:
                return reader(row.get(field, ""), field)
            except ValueError as error:
                raise TraceError(f"line {line}: {self._columns[field].name}: {error}") from None

        return Task(
            read("arrival", self._sent_us),
            read("tenant", self._tenant),
            row.get("queue") or DEFAULT_QUEUE,
            read("duration", self._length_us),
            read("cost", self._cost),
            None
            if row.get("deadline", "").lower() in _BLANKS
            else read("deadline", self._length_us),
            read("member", self._member),
        )

    def _tenant(self, text: str, _field: str) -> str:
        return units.parse_tenant(cells.read_id(text)) or units.DEFAULT_TENANT

    def _member(self, text: str, _field: str) -> str | None:
        return None if text in _NO_MEMBER else units.parse_member(cells.read_id(text))

    def _seconds(self, text: str, field: str) -> Decimal:
        if not text:
            raise ValueError("the cell is empty; fill it in, or delete the row")
        return cells.read_seconds(text, self._mark, self._columns[field].unit_s)

    def _sent_us(self, text: str, field: str) -> int:
        seconds = cells.read_timestamp(text, self._order)
        is_dated = seconds is not None
        if seconds is None:
            seconds = self._seconds(text, field)
        if self._is_dated not in (None, is_dated):
            raise ValueError(f"{text!r}: the column mixes timestamps with plain seconds")
        self._is_dated = is_dated
        if abs(seconds) > 2 * _MOST_S:
            raise ValueError(
                f"{text!r} is too far off. Give the column's unit, as in --column arrival_ms=NAME, "
                "or with arrival_us or arrival_ns"
            )
        return round(seconds * 10**6)

    def _length_us(self, text: str, field: str) -> int:
        seconds = self._seconds(text, field)
        if not 0 <= seconds <= _MOST_S:
            raise ValueError(f"{text!r} must be 0 or more seconds, and under 100 years")
        return round(seconds * 10**6)

    def _cost(self, text: str, _field: str) -> float:
        number = Decimal(1) if text.lower() in _BLANKS else cells.read_number(text, self._mark)
        if number is None:
            raise ValueError(f"{text!r} is not a number")
        return units.parse_cost(float(number))


def _refuse_day_numbers(sheet: Sheet) -> None:
    """A spreadsheet that loses a date's format writes it as days since 1900, with many decimals."""
    name = sheet.columns["arrival"].name
    if all(_DAY_NUMBER.fullmatch(row["arrival"]) for _, row in sheet.rows):
        for line, row in sheet.rows:
            if len(row["arrival"]) > len("46000.123456"):
                raise TraceError(
                    f"line {line}: {name}: {row['arrival']!r} looks like a spreadsheet's day "
                    "number. Format the column as dates, or if it is seconds, round to 6 decimals"
                )


def _place_in_trace(task: Task) -> tuple[int, str, str, int, float, int, str]:
    """Every field breaks ties, so that the order of the rows cannot change the result."""
    deadline_us = -1 if task.deadline_us is None else task.deadline_us
    return (*task[:5], deadline_us, task.member or "")


def read_trace(
    path: Path,
    mark: DecimalMark | None = None,
    order: DateOrder | None = None,
    names: ColumnNames | None = None,
) -> Trace:
    try:
        sheet = read_sheet(path.read_bytes(), names or ColumnNames())
        _refuse_day_numbers(sheet)
        rows = _Rows(sheet, mark, order)
        tasks = [rows.task(line, row) for line, row in sheet.rows]
    except OSError as error:
        raise TraceError(f"{path}: cannot read the trace: {error.strerror}") from None
    except TraceError as error:
        raise TraceError(f"{path}: {error}") from None
    if not tasks:
        raise TraceError(f"{path}: there is a header, and no rows below it")
    tasks.sort(key=_place_in_trace)
    first_us = tasks[0].sent_us
    return Trace(
        [task._replace(sent_us=task.sent_us - first_us) for task in tasks],
        first_us // 10**6 if first_us >= _UNIX_TIME_S * 10**6 else _UNDATED_S,
    )
