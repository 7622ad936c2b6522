"""Which of a header's columns is which field of a trace, and in what unit."""

from __future__ import annotations

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from fairqueue._policy.explain import did_you_mean

REQUIRED = ("arrival", "tenant", "duration")
HEADER = "arrival_s,tenant,duration_s"
_TIMES = {"arrival": "arrival timestamp", "duration": "duration runtime", "deadline": "deadline"}
_FIELDS = ("arrival", "tenant", "duration", "cost", "deadline", "queue")
_SECOND = Decimal(1)
_USUAL_UNITS = {
    "1": "s sec secs seconds time",
    "0.001": "ms millis milliseconds",
    "60": "min minutes",
}
_MORE_UNITS = {
    "1e-6": "us µs micros microseconds",
    "1e-9": "ns nanos nanoseconds",
    "3600": "h hours",
}


def _by_word(units: dict[str, str]) -> dict[str, Decimal]:
    return {word: Decimal(seconds) for seconds, words in units.items() for word in words.split()}


_UNITS_S = _by_word(_USUAL_UNITS | _MORE_UNITS)


class Column(NamedTuple):
    name: str
    # The seconds in one of its units.
    unit_s: Decimal


def key_of(name: str) -> str:
    """Names that differ only in case, spaces or punctuation are the same."""
    return re.sub(r"[\W_]", "", name.lower())


# The field and unit of each name that needs no `--column`, by its key. An earlier name wins.
_USUAL = {
    stem + unit: (field, unit_s)
    for field, stems in _TIMES.items()
    for stem in stems.split()
    for unit, unit_s in ({"": _SECOND} | _by_word(_USUAL_UNITS)).items()
} | {name: (name.removesuffix("id"), _SECOND) for name in ("tenant", "tenantid", "cost", "queue")}


class ColumnNames:
    """The usual names, and the file's own. Each of `choices` is FIELD=NAME, as in `--column`."""

    def __init__(self, choices: Iterable[str] = ()) -> None:
        self._chosen: dict[str, Column] = {}
        for choice in choices:
            field, column = _read_choice(choice)
            if self._chosen.setdefault(field, column) != column:
                raise ValueError(f"{field} is given twice")
        taken = {key_of(column.name) for column in self._chosen.values()}
        # Each is (key, field, unit). The first that a header has for a field wins.
        self._candidates = [
            *((key_of(name), field, unit_s) for field, (name, unit_s) in self._chosen.items()),
            *(
                (key, field, unit_s)
                for key, (field, unit_s) in _USUAL.items()
                if field not in self._chosen and key not in taken
            ),
        ]
        self._keys = taken | _USUAL.keys()

    def knows(self, name: str) -> bool:
        return key_of(name) in self._keys

    def find(self, header: list[str]) -> dict[str, Column]:
        """The header's column for each field that it has."""
        names = {key_of(name): name for name in header}
        return {
            field: Column(names[key], unit_s)
            for key, field, unit_s in reversed(self._candidates)
            if key in names
        }

    def missing(self, found: dict[str, Column]) -> list[str]:
        """The names of the columns that a header must have besides these."""
        needed = dict(zip(REQUIRED, HEADER.split(","), strict=True))
        needed |= {field: column.name for field, column in self._chosen.items()}
        return [name for field, name in needed.items() if field not in found]


def _read_choice(choice: str) -> tuple[str, Column]:
    ours, _, name = (part.strip() for part in choice.partition("="))
    if not key_of(name):
        raise ValueError(f"give a field and the column's name, as tenant=groupId, not {choice!r}")
    field, _, unit = ours.lower().partition("_")
    if field not in _FIELDS or (unit and (field not in _TIMES or unit not in _UNITS_S)):
        raise ValueError(f"{ours!r} is not a field; {did_you_mean(ours, _FIELDS, 'fields')}")
    return field, Column(name, _UNITS_S.get(unit or _last_word(name), _SECOND))


def _last_word(name: str) -> str:
    """It may be a unit, as in `took_ms`, `tookMs` or `Took (ms)`."""
    words: list[str] = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return words[-1].lower()
