"""Finds tenants by name, a page at a time. No key has them all, so it goes through several."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Callable, Sequence
from datetime import date
from operator import methodcaller
from typing import NamedTuple, Protocol

from fairqueue._broker import records, usage
from fairqueue._broker.asking import Survey, by_home
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import Keys, escape_once, pattern_for, unescape

_NAMES_A_SEARCH_STEP = 1000
_CURSOR = re.compile(r"(\d{1,6})\.(\d{1,6})\.([\w.@%-]*)", re.ASCII)
_BAD_CURSOR = "this is not a place in the list of tenants; start from its first page"


_KeyIn = Callable[[Keys], str]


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


def _lacking(survey: Survey, command: str, key_in: _KeyIn, tenants: Sequence[str]) -> list[str]:
    """Those for which the command finds nothing. It leaves out any whose shard is down."""
    lacking = set()
    for shard, names in by_home(survey.broker, tenants).items():
        words = (command, key_in(shard.keys), *map(escape_once, names))
        if reply := survey.ask(shard, methodcaller("read", words)):
            lacking |= {name for name, value in zip(names, reply[1], strict=True) if not value}
    return [tenant for tenant in tenants if tenant in lacking]


class _Month(NamedTuple):
    """Those that have usage in a month, in order."""

    survey: Survey
    key_in: _KeyIn

    def step(self, place: str, count: int, text: str) -> tuple[list[str], str | None]:
        def first(shard: Broker) -> list[bytes]:
            words = ("ZRANGEBYLEX", self.key_in(shard.keys), f"({place}", "+", "LIMIT", 0, count)
            return list(shard.read(words)[1])

        names = sorted(itertools.chain(*self.survey.each(first)))[:count]
        return list(map(unescape, names)), names[-1].decode() if len(names) == count else None

    def lacks(self, tenants: Sequence[str]) -> list[str]:
        return _lacking(self.survey, "ZMSCORE", self.key_in, tenants)


class _Hash(NamedTuple):
    """Those that have a record in a queue, or an override. A place is "CURSOR-SHARD"."""

    survey: Survey
    key_in: _KeyIn

    def step(self, place: str, count: int, text: str) -> tuple[list[str], str | None]:
        (start, _, at), shards = place.partition("-"), self.survey.shards
        if (number := _number(at)) >= len(shards):
            raise ValueError(_BAD_CURSOR)
        key, pattern = self.key_in(shards[number].keys), pattern_for(text)
        read = methodcaller(
            "read", ("HSCAN", key, _number(start), "MATCH", pattern, "COUNT", count)
        )
        _, (cursor, page) = self.survey.ask(shards[number], read) or (0, (b"0", []))
        names = sorted(unescape(name) for name in page[::2] if name != b"*")
        if cursor != b"0":
            return names, f"{cursor.decode()}-{number}" if number else cursor.decode()
        return names, f"-{number + 1}" if shards[number + 1 :] else None

    def lacks(self, tenants: Sequence[str]) -> list[str]:
        return _lacking(self.survey, "HMGET", self.key_in, tenants)


class _InPolicy(NamedTuple):
    broker: Broker

    def step(self, place: str, count: int, text: str) -> tuple[list[str], str | None]:
        names, start = list(self.broker.policy().tenants), _number(place)
        end = start + count
        return names[start:end], str(end) if end < len(names) else None

    def lacks(self, tenants: Sequence[str]) -> list[str]:
        return [tenant for tenant in tenants if tenant not in self.broker.policy().tenants]


def _overridden(survey: Survey) -> _Source:
    return _Hash(survey, lambda keys: keys.overrides)


def _sources(survey: Survey) -> list[_Source]:
    month = (usage.today_of(survey.broker).replace(day=1) - date(1970, 1, 1)).days
    queues = records.queue_names(survey.broker)
    return [
        _Month(survey, methodcaller("usage", month)),
        _overridden(survey),
        _InPolicy(survey.broker),
        *(_Hash(survey, methodcaller("queue", name)) for name in queues),
    ]


def _in_none(sources: Sequence[_Source], tenants: list[str]) -> list[str]:
    for source in sources:
        tenants = source.lacks(tenants) if tenants else []
    return tenants


def is_known(broker: Broker, tenant: str) -> bool:
    """Whether it has work, usage this month, an override, or a table in the policy."""
    return not _in_none(_sources(Survey(broker.of_tenant(tenant))), [tenant])


def page(
    broker: Broker, text: str, limit: int, cursor: str, seconds: float, *, overridden: bool = False
) -> Page:
    """Known tenants whose ids have `text`, in any case. After `seconds`, it gives what it has.

    It leaves out the shards that are down.
    """
    if not (start := _CURSOR.fullmatch(cursor or "0.0.")):
        raise ValueError(_BAD_CURSOR)
    at, skip, place = int(start[1]), int(start[2]), start[3]
    survey = Survey(broker)
    sources = [_overridden(survey)] if overridden else _sources(survey)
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
