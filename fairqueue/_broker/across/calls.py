"""The typed call of `scripts/fetch_shard.lua`."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Argument
from fairqueue._broker.leasing import Ending, number_of
from fairqueue._broker.names import escape, unescape
from fairqueue._broker.tasks import StoredTask, parse_all

_NUMBERS = struct.Struct("<??12d")
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Standing(NamedTuple):
    """A queue on one shard, as `reading/standing.lua` explains it."""

    is_told: bool
    is_ready: bool
    clock: float
    most_used: float
    rank: float
    used: float
    level: float
    weight: float
    running: float
    bystanders: float
    bystander_weight: float
    queued: float
    waiting_tenants: float
    timer_ms: float
    claims: dict[str, dict[str, int]]


class Reply(NamedTuple):
    now_ms: int
    again_ms: int
    reporting: list[str]
    standings: dict[str, Standing]
    letters: list[bytes]
    # For the copies that the next task needs, as `flow/asking.lua` makes it.
    request: dict[str, Any] | None
    has_used_hold: bool
    is_kept_back: bool
    has_suspect: bool
    tasks: list[StoredTask]


def _parse_standing(packed: bytes) -> tuple[str, Standing]:
    name, claims, _ = packed[_NUMBERS.size :].split(b"\0")
    fields: tuple[Any, ...] = (*_NUMBERS.unpack_from(packed), json.loads(claims) if claims else {})
    return unescape(name), Standing._make(fields)


def fetch(
    shard: Broker,
    worker_id: str,
    *,
    view: dict[str, Any],
    watched: Sequence[str],
    endings: Iterable[Ending],
    queue: str,
    number: int,
    free: int,
) -> Reply:
    words: list[Argument] = [worker_id, number, free, escape(queue)]
    words += " ".join(map(escape, watched)), _encode(view)
    for lease, outcome, took_us, detail in endings:
        words += number_of(lease), outcome, took_us, detail
    reply = shard.run("fetch_shard", *words, repeatable=False)
    now_ms, again_ms, reporting, standings, letters, request, used, kept_back, suspects = reply[:9]
    return Reply(
        now_ms,
        again_ms,
        list(map(unescape, reporting.split())),
        dict(map(_parse_standing, standings)),
        letters,
        json.loads(request) if request else None,
        bool(used),
        bool(kept_back),
        bool(suspects),
        parse_all(reply[9:]),
    )
