"""Finds tenants by name, a page at a time. No key has them all, so it goes through several."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple, Protocol

from fairqueue._broker import records, usage
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape_once, pattern_for, unescape

_NAMES_A_SEARCH_STEP = 1000
_CURSOR = re.compile(r"(\d{1,6})\.(\d{1,6})\.([\w.@%-]*)", re.ASCII)
_BAD_CURSOR = "this is not a place in the list of tenants; start from its first page"


class Page(NamedTuple):
    tenants: list[str]
    # Where the next page starts, or None at the end.
    cursor: str | None


class _Source(Protocol):
    def step(self, place: str, count: int, text: str) -> tuple[list[str], str | None]:
        """About `count` tenants from `place`, which is at first "", and the place after them.

        It may leave out those that lack `text`.
        """

    def lacks(self, tenants: Sequence[str]) -> list[str]: ...


def _number(place: str) -> int:
    if not re.fullmatch(r"\d{0,19}", place):
        raise ValueError(_BAD_CURSOR)
    return int(place or 0)


class _Month(NamedTuple):
    """Those that have usage in a month, in order."""

    broker: Broker
    key: str

    def step(self, place: str, count: int, text: str) -> tuple[list[str], str | None]:
        _, names = self.broker.read(("ZRANGEBYLEX", self.key, f"({place}", "+", "LIMIT", 0, count))
        return list(map(unescape, names)), names[-1].decode() if len(names) == count else None

    def lacks(self, tenants: Sequence[str]) -> list[str]:
        _, scores = self.broker.read(("ZMSCORE", self.key, *map(escape_once, tenants)))
        return [tenant for tenant, score in zip(tenants, scores, strict=True) if not score]


class _Hash(NamedTuple):
    """Those that have a record in a queue, or an override."""

    broker: Broker
    key: str

    def step(self, place: str, count: int, text: str) -> tuple[list[str], str | None]:
        scan = ("HSCAN", self.key, _number(place), "MATCH", pattern_for(text), "COUNT", count)
        _, (cursor, page) = self.broker.read(scan)
        names = sorted(unescape(name) for name in page[::2] if name != b"*")
        return names, None if cursor == b"0" else cursor.decode()

    def lacks(self, tenants: Sequence[str]) -> list[str]:
        _, values = self.broker.read(("HMGET", self.key, *map(escape_once, tenants)))
        return [tenant for tenant, value in zip(tenants, values, strict=True) if not value]


class _InPolicy(NamedTuple):
    broker: Broker

    def step(self, place: str, count: int, text: str) -> tuple[list[str], str | None]:
        names, start = list(self.broker.policy().tenants), _number(place)
        end = start + count
        return names[start:end], str(end) if end < len(names) else None

    def lacks(self, tenants: Sequence[str]) -> list[str]:
        return [tenant for tenant in tenants if tenant not in self.broker.policy().tenants]


def _sources(broker: Broker) -> list[_Source]:
    month = (usage.today_of(broker).replace(day=1) - date(1970, 1, 1)).days
    return [
        _Month(broker, broker.keys.usage(month)),
        _Hash(broker, broker.keys.overrides),
        _InPolicy(broker),
        *(_Hash(broker, broker.keys.queue(name)) for name in records.queue_names(broker)),
    ]


def _in_none(sources: Sequence[_Source], tenants: list[str]) -> list[str]:
    for source in sources:
        tenants = source.lacks(tenants) if tenants else []
    return tenants


def is_known(broker: Broker, tenant: str) -> bool:
    """Whether it has work, usage this month, an override, or a table in the policy."""
    return not _in_none(_sources(broker), [tenant])


def page(
    broker: Broker, text: str, limit: int, cursor: str, seconds: float, *, overridden: bool = False
) -> Page:
    """Known tenants whose ids have `text`, in any case. After `seconds`, it gives what it has."""
    if not (start := _CURSOR.fullmatch(cursor or "0.0.")):
        raise ValueError(_BAD_CURSOR)
    at, skip, place = int(start[1]), int(start[2]), start[3]
    sources = [_Hash(broker, broker.keys.overrides)] if overridden else _sources(broker)
    stops_at, wanted = time.monotonic() + seconds, text.casefold()
    found: list[str] = []
    while at < len(sources):
        # Past the first source most names have been listed already, so that is a search too.
        count = _NAMES_A_SEARCH_STEP if text or at else limit + 1
        names, following = sources[at].step(place, count, text)
        new = _in_none(sources[:at], [name for name in names if wanted in name.casefold()])[skip:]
        if len(new) > (room := limit - len(found)):
            return Page(found + new[:room], f"{at}.{skip + room}.{place}")
        found += new
        at, skip, place = (at + 1, 0, "") if following is None else (at, 0, following)
        if at < len(sources) and time.monotonic() > stops_at:
            return Page(found, f"{at}.0.{place}")
    return Page(found, None)
