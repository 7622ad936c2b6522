"""Which of a header's columns is which field of a trace, and in what unit."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from fairqueue._policy.explain import did_you_mean

REQUIRED = ("arrival", "tenant", "duration")
HEADER = "arrival_s,tenant,duration_s"
_TIMES = {"arrival": "arrival timestamp", "duration": "duration runtime", "deadline": "deadline"}
_FIELDS = ("arrival", "tenant", "duration", "cost", "deadline", "queue", "member")
# No other name, such as `user`, is taken for the member: that a file has one does not say that the
# app shares by it.
_PLAIN_NAMES = ("tenant", "tenantid", "cost", "queue", "member")
_SECOND = Decimal(1)
_USUAL_UNITS = {
    "1": "s sec secs seconds time",
    "0.001": "ms millis milliseconds",
    "60": "min minutes",
}
# Those that count only in a column that `--column` names.
_MORE_UNITS = {
    "1e-9": "ns nsec nanos nanoseconds",
    "1e-6": "us \N{GREEK SMALL LETTER MU}s usec micros microseconds",
    "1e-3": "msec msecs",
    "60": "mins minute",
    "3600": "h hr hrs hour hours",
    "86400": "d days",
}


def _by_word(units: dict[str, str]) -> dict[str, Decimal]:
    return {word: Decimal(seconds) for seconds, words in units.items() for word in words.split()}


_UNITS_S = _by_word(_USUAL_UNITS) | _by_word(_MORE_UNITS)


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
} | {name: (name.removesuffix("id"), _SECOND) for name in _PLAIN_NAMES}


class _Choice(NamedTuple):
    name: str
    # None leaves it to the column's name.
    unit_s: Decimal | None


class ColumnNames:
    """The usual names, and the file's own. Each of `choices` is FIELD=NAME, as in `--column`."""

    def __init__(self, choices: Iterable[str] = (), *, has_members: bool = True) -> None:
        self._has_members = has_members
        self._chosen: dict[str, _Choice] = {}
        for field, choice in map(_read_choice, choices):
            if self._chosen.setdefault(field, choice) != choice:
                raise ValueError(f"{field} is given twice")
        if not has_members:
            self._chosen.pop("member", None)
        self._chosen_keys = {key_of(choice.name) for choice in self._chosen.values()}

    def knows(self, name: str) -> bool:
        return key_of(name) in _USUAL or key_of(name) in self._chosen_keys

    def find(self, header: list[str]) -> dict[str, Column]:
        """The header's column for each field that it has."""
        names = {key_of(name): name for name in header}
        # With `tenant=queue` the trace has no queues, but with `cost=duration` it has durations.
        found = {
            field: Column(names[key], unit_s)
            for key, (field, unit_s) in reversed(_USUAL.items())
            if key in names and field not in self._chosen
            if field in REQUIRED or key not in self._chosen_keys
            if field != "member" or self._has_members
        }
        for field, choice in self._chosen.items():
            if name := choice.name if choice.name in header else names.get(key_of(choice.name)):
                found[field] = Column(name, choice.unit_s or _unit_in(name))
        return found

    def is_ambiguous(self, name: str, header: list[str]) -> bool:
        """A chosen name that is spelled exactly tells `_id` from `id`."""
        if any(choice.name == name for choice in self._chosen.values()):
            return header.count(name) > 1
        return [key_of(other) for other in header].count(key_of(name)) > 1

    def missing(self, found: dict[str, Column]) -> list[str]:
        """The names of the columns that a header must have besides these."""
        needed = dict(zip(REQUIRED, HEADER.split(","), strict=True))
        needed |= {field: choice.name for field, choice in self._chosen.items()}
        return [name for field, name in needed.items() if field not in found]

    def explain_missing(self, header: list[str]) -> str:
        advice = f"a trace starts with the header {HEADER}, or takes --column tenant=NAME and so on"
        if self._chosen:
            advice = f"the file has {textwrap.shorten(', '.join(map(repr, header)), 300)}"
        return f"no column is named {' or '.join(self.missing(self.find(header)))}; {advice}"


def _read_choice(choice: str) -> tuple[str, _Choice]:
    ours, _, name = (part.strip() for part in choice.partition("="))
    if not key_of(name):
        raise ValueError(f"give a field and the column's name, as tenant=groupId, not {choice!r}")
    field, _, unit = ours.lower().partition("_")
    if field not in _FIELDS or (unit and field not in _TIMES):
        raise ValueError(f"{ours!r} is not a field; {did_you_mean(ours, _FIELDS, 'fields')}")
    if unit and unit not in _UNITS_S:
        raise ValueError(f"{unit!r} is not a unit; the units are: ns, us, ms, s, min, h, d")
    return field, _Choice(name, _UNITS_S.get(unit))


def _unit_in(name: str) -> Decimal:
    """By the name's last word, as in `took_ms`, `tookMs` or `Took (ms)`, or else a second."""
    if usual := _USUAL.get(key_of(name)):
        return usual[1]
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=[A-Z][a-z])", " ", name)
    last_word = re.findall(r"[^\W_]+", spaced)[-1]
    return _UNITS_S.get(last_word.casefold(), _SECOND)
