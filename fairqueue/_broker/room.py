"""Moves room under a queue's bound to the shard that lacks it. `limits/room.lua` has the rules."""

from __future__ import annotations

import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE, Argument
from fairqueue._broker.names import escape
from fairqueue._broker.refusals import Verdict

_WRAP = 2**50
_MOST_TRIES, _PAUSE_S = 24, 0.002
# A queue with less than this part to spare is not surveyed again until a tenth of its bound could
# have left: at 100,000 tasks or a gigabyte a second.
_NEARLY_FULL = 0.02
_REST_S, _LONGEST_REST_S = {"queue_full": 1e-6, "queue_bytes": 1e-10}, 0.25
_resting_until: dict[tuple[object, ...], float] = {}
_jitter = random.SystemRandom()


@dataclass
class _Part:
    """One shard's, in units."""

    shard: Broker
    units: int
    spare: int
    spare_after: int
    whole: int
    totals: dict[str, int]


def with_room(shard: Broker, attempt: Callable[[], Verdict | None]) -> Verdict | None:
    """Repeats an attempt that only this shard lacks room for. The last refusal is not counted."""
    if not ((verdict := attempt()) and verdict.lacks):
        return verdict
    tries: Counter[object] = Counter()
    while verdict and verdict.lacks:
        need = verdict.queue, verdict.reason, verdict.lacks
        if tries[need]:
            # Producers on two shards may be taking the same room from each other.
            time.sleep(_jitter.uniform(0, _PAUSE_S * tries[need]))
        tries[need] += 1
        if tries[need] > _MOST_TRIES or not make_room(shard, verdict):
            break
        verdict = attempt()
    return verdict


def make_room(shard: Broker, verdict: Verdict) -> bool:
    """Borrows what a refusal says that its shard lacks. Returns whether to try again."""
    if not verdict.lacks:
        return False
    amount, is_small = verdict.lacks
    topic = id(shard.whole.client.server), verdict.queue, verdict.reason, verdict.limit, is_small
    if time.monotonic() < _resting_until.get(topic, 0):
        return False
    market = _Market(shard, verdict.queue, verdict.reason, is_small)
    market.survey(amount)
    if market.mend():
        market.survey(amount)
    parts = market.parts.values()
    if sum(part.spare for part in parts) < _NEARLY_FULL * market.parts[shard.number].whole:
        if len(_resting_until) > 1000:
            _resting_until.clear()
        rest_s = min(_LONGEST_REST_S, (verdict.limit or 0) * _REST_S[verdict.reason])
        _resting_until[topic] = time.monotonic() + rest_s
    if sum(part.spare_after for part in parts) < 0:
        return market.is_unsettled
    market.borrow()
    return True


class _Market:
    """The parts of one bound, as one shard that needs more finds them."""

    def __init__(self, shard: Broker, queue: str, measure: str, is_small: bool) -> None:
        self.parts: dict[int, _Part] = {}
        self._shard, self._measure, self._is_small = shard, measure, is_small
        self._topic: list[Argument] = [escape(queue), measure, int(is_small)]

    def survey(self, amount: int) -> None:
        """A shard that is down keeps its part."""
        self.parts = {self._shard.number: self._read(self._shard, amount)}
        for other in self._shard.whole.shards:
            if other.number != self._shard.number:
                with contextlib.suppress(*UNREACHABLE):
                    self.parts[other.number] = self._read(other, 0)

    @property
    def is_unsettled(self) -> bool:
        """Units were on their way while it was read, so its sum may be short."""
        return any(self._missed_steps(part) for part in self.parts.values())

    def mend(self) -> bool:
        """Completes moves that only one side has recorded. Returns whether there were any."""
        was_unsettled = self.is_unsettled
        for part in self.parts.values():
            if steps := self._missed_steps(part):
                with contextlib.suppress(*UNREACHABLE):
                    part.shard.run("move_room", *self._topic, *steps)
            elif part.units < 0:
                # After a failover it gave the same units twice, so the others have too many.
                self._collect(part, -part.units, 0)
                was_unsettled = True
        return was_unsettled

    def borrow(self) -> None:
        """Takes more than is needed, so that this is rare, but little of the last tenth."""
        own = self.parts[self._shard.number]
        if own.spare_after < 0:
            spare = sum(part.spare_after for part in self.parts.values())
            even = own.whole // len(self._shard.whole.shards)
            extra = spare // (2 * len(self.parts) if self._is_small else 4)
            self._collect(own, -own.spare_after, min(extra, max(own.units, even)))

    def _read(self, shard: Broker, amount: int) -> _Part:
        units, spare, spare_after, whole, words = shard.run("survey_room", *self._topic, amount)
        totals = {words[at].decode(): int(words[at + 1]) for at in range(0, len(words), 2)}
        return _Part(shard, units, spare, spare_after, whole, totals)

    def _total(self, part: _Part, side: str, peer: _Part) -> int:
        return part.totals.get(f"{self._measure}{side}{peer.shard.number}", 0)

    def _missed_steps(self, part: _Part) -> list[Argument]:
        steps: list[Argument] = []
        for peer in self.parts.values():
            for step, own_side, peers_side in (("gave", ">", "<"), ("received", "<", ">")):
                total = self._total(peer, peers_side, part)
                if 0 < (total - self._total(part, own_side, peer)) % _WRAP < _WRAP // 2:
                    steps += step, peer.shard.number, total
        return steps

    def _collect(self, own: _Part, needed: int, extra: int) -> None:
        """From the richest first. A lender keeps half of its spare room, if the rest is enough."""
        lenders = [part for part in self.parts.values() if part is not own and part.spare > 0]
        lenders.sort(key=lambda part: part.spare, reverse=True)
        halves = sum(part.spare // 2 for part in lenders)
        wanted = needed + extra
        steps: list[Argument] = []
        for lender in lenders:
            amount = min(wanted, lender.spare // 2 if halves >= needed else lender.spare)
            if amount > 0:
                total = (self._total(lender, ">", own) + amount) % _WRAP
                with contextlib.suppress(*UNREACHABLE):
                    total = lender.shard.run(
                        "move_room", *self._topic, "lend", own.shard.number, total
                    )
                    steps += "received", lender.shard.number, total
                    wanted -= amount
        if steps:
            own.shard.run("move_room", *self._topic, *steps)
