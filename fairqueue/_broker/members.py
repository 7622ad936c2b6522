"""A tenant's members that have work in a queue, a page at a time."""

from __future__ import annotations

import re
import time
from typing import NamedTuple

from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape, escape_once, pattern_for, unescape

_NAMES_A_SEARCH_STEP = 200


class Member(NamedTuple):
    name: str
    # Whatever they wait for.
    waiting: int
    running: int
    # Of its tasks that wait only for their turn.
    oldest_age: float
    at_max_running: bool


class Page(NamedTuple):
    members: list[Member]
    # None at the end.
    cursor: str | None


def page(
    broker: Broker, queue: str, tenant: str, *, text: str, rows: int, cursor: str, seconds: float
) -> Page:
    """About `rows` of those whose name has `text`, in any case. It stops after `seconds`."""
    if not re.fullmatch(r"\d{0,19}", cursor, re.ASCII):
        raise ValueError("this is not a place in the list of members; start from its first page")
    found: list[Member] = []
    shard = broker.of_tenant(tenant)
    pattern, count = pattern_for(text), _NAMES_A_SEARCH_STEP if text else rows
    stops_at = time.monotonic() + seconds
    while True:
        now_ms, after, *listed = shard.run(
            "list_members", escape(queue), escape_once(tenant), cursor or 0, pattern, count
        )
        for name, tasks, running, since_ms, is_held in listed:
            if text.casefold() in (member := unescape(name)).casefold():
                age = max(0, now_ms - since_ms) / 1000 if since_ms else 0
                found.append(Member(member, tasks - running, running, age, bool(is_held)))
        cursor = after.decode()
        if cursor == "0" or len(found) >= rows or time.monotonic() > stops_at:
            return Page(sorted(found), None if cursor == "0" else cursor)
