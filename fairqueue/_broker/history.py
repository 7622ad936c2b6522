"""A queue's recent history, which `lua/records/history.lua` keeps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fairqueue._broker.asking import Survey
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


class _Series(NamedTuple):
    """One shard's samples, the oldest first."""

    now: float
    samples: list[Sample]
    # It has no earlier ones, so its totals were 0 before these.
    is_whole: bool
    is_busy: bool


def _in_slots(series: _Series, slots: Sequence[int], every_s: int) -> Iterator[Sample]:
    """A sample for each slot of time. An idle shard takes none: it has no tasks, and its totals."""
    own = {int(one.at // every_s): one for one in series.samples}
    last = series.samples[0] if own and not series.is_whole else Sample(0, 0, 0, 0, 0, 0, 0, 0)
    for slot in slots:
        last = own.get(slot, last)
        # Or it is busy, and has yet to take the sample that another has just taken.
        is_late = series.is_busy and slot == series.now // every_s and slot - 1 in own
        if slot in own:
            yield last
        else:
            yield last._replace(at=0) if is_late else Sample(0, 0, 0, 0, *last[4:])


def _added_up(parts: Sequence[_Series], every_s: int) -> Iterator[Sample]:
    slots = sorted({int(one.at // every_s) for part in parts for one in part.samples})
    for samples in zip(*(_in_slots(part, slots, every_s) for part in parts), strict=True):
        at, queued, running, ages, *totals = zip(*samples, strict=True)
        yield Sample(max(at), sum(queued), sum(running), max(ages), *map(sum, totals))


def read(broker: Broker, queue: str, seconds: float) -> list[Sample]:
    """The oldest first. There are none for a time when the queue was idle, or nobody sampled it."""
    is_long = seconds > _EVERY_S * _KEPT
    every_s = _LONG_EVERY_S if is_long else _EVERY_S
    last = min(_KEPT, math.ceil(seconds / every_s))

    def series_of(shard: Broker) -> _Series:
        key = shard.keys.queue(queue, "long-history" if is_long else "history")
        now_ms, texts, busy = shard.read(
            ("LRANGE", key, 0, last), ("ZSCORE", shard.keys.busy, escape(queue))
        )
        samples = sorted(one for one in map(_parse, texts) if one.at <= now_ms / 1000)
        return _Series(now_ms / 1000, samples, len(texts) < last, bool(busy))

    parts = Survey(broker).each(series_of)
    samples = _added_up(parts, every_s) if parts[1:] else parts[0].samples
    now = max(part.now for part in parts)
    return [one for one in samples if now - one.at <= seconds]


def sample(broker: Broker, queue: str) -> None:
    """Adds one if it is due. The queue's workers do so by themselves."""
    Survey(broker).each(lambda shard: shard.run("sample", escape(queue)))
