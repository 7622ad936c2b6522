"""A queue's recent history, which `lua/records/history.lua` keeps."""

from __future__ import annotations

import math
from typing import NamedTuple

from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape

_EVERY_S, _LONG_EVERY_S, _KEPT = 5, 120, 720


class Sample(NamedTuple):
    at: float
    queued: int
    running: int
    oldest_age: float
    # Totals since the queue's first task.
    accepted: int
    finished: int
    refused: int
    expired: int


def _parse(text: bytes) -> Sample:
    at_ms, queued, running, age_ms, *totals = map(int, text.split())
    return Sample(at_ms / 1000, queued, running, age_ms / 1000, *totals)


def read(broker: Broker, queue: str, seconds: float) -> list[Sample]:
    """The oldest first. There are none for a time when the queue was idle, or nobody sampled it."""
    is_long = seconds > _EVERY_S * _KEPT
    key = broker.keys.queue(queue, "long-history" if is_long else "history")
    last = min(_KEPT, math.ceil(seconds / (_LONG_EVERY_S if is_long else _EVERY_S)))
    now_ms, texts = broker.read(("LRANGE", key, 0, last))
    return sorted(one for one in map(_parse, texts) if 0 <= now_ms / 1000 - one.at <= seconds)


def sample(broker: Broker, queue: str) -> None:
    """Adds one if it is due. The queue's workers do so by themselves."""
    broker.run("sample", escape(queue))
