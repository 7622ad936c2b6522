"""Which shard a worker goes to next, for one queue.

The shards keep one virtual time (`fairness/following.lua`), so the next tenant is the one with the
least rank on any shard. What a worker knows of a shard is as old as its last call there. So it
only proposes: the shard is told the others' best, and starts nothing if its own tenant is behind.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from fairqueue._broker.across.calls import Standing

_ROUNDING = 1 - 1e-9
_MOST_VAIN_CALLS = 2
_SUMMED_AT = slice(Standing._fields.index("weight"), Standing._fields.index("timer_ms"))
_SUMMED = Standing._fields[_SUMMED_AT]


def take_due(due_at: dict[int, float], now_s: float) -> list[int]:
    """Removes the shards whose time has come, and returns them."""
    due = [shard for shard, at_s in list(due_at.items()) if at_s <= now_s]
    for shard in due:
        due_at.pop(shard, None)
    return due


def note_due(
    due_at: dict[int, float], shard: int, in_ms: float, now_s: float, may_be_old: bool
) -> None:
    """A negative `in_ms` is never. An old reply may not put off what a newer one has said."""
    at_s = now_s + in_ms / 1000 if in_ms >= 0 else math.inf
    if may_be_old and at_s >= due_at.get(shard, math.inf):
        return
    if in_ms >= 0:
        due_at[shard] = at_s
    else:
        due_at.pop(shard, None)


class Turn(NamedTuple):
    shard: int
    # As `scripts/fetch_shard.lua` takes them.
    limit: float | None = None
    insists: bool = False


class Tries:
    """What one round of calls, for the same free slots, has found."""

    def __init__(self) -> None:
        self.asked: set[int] = set()
        self.in_vain: Counter[int] = Counter()
        self.is_kept_back = False


class Turns:
    """Any thread may note a standing or wake a shard. Each change is one atomic operation."""

    def __init__(self) -> None:
        self.clock: float | None = None
        # Shards that may have a tenant of which their standing says nothing, the earliest first.
        self.woken: dict[int, None] = {}
        self._standings: dict[int, Standing] = {}
        # When time alone could give a shard work, in seconds.
        self._due_at: dict[int, float] = {}

    def note(self, shard: int, standing: Standing, now_s: float, may_be_old: bool) -> None:
        self._standings[shard] = standing
        note_due(self._due_at, shard, standing.timer_ms, now_s, may_be_old)
        if standing.is_ready and not standing.is_told:
            self.wake(shard)

    def wake(self, shard: int) -> None:
        self.woken[shard] = None

    def forget(self, shard: int, *, keeps_timer: bool = False) -> None:
        self._standings.pop(shard, None)
        if not keeps_timer:
            self._due_at.pop(shard, None)

    def wake_those_due(self, now_s: float) -> list[int]:
        due = take_due(self._due_at, now_s)
        for shard in due:
            self.wake(shard)
        return due

    @property
    def next_due_s(self) -> float:
        return min(list(self._due_at.values()), default=math.inf)

    @property
    def has_backlog(self) -> bool:
        return any(it.is_ready for it in list(self._standings.values()))

    @property
    def has_work(self) -> bool:
        return bool(self.woken) or self.has_backlog

    def is_next(self, shard: int) -> bool:
        ranks = self._open_ranks()
        return shard in ranks and ranks[shard] <= min(ranks.values())

    def advance_clock(self) -> None:
        """To the least `used` among the next tenants, or with nobody runnable past every debt."""
        standings = dict(self._standings)
        told = [it for it in standings.values() if it.is_told]
        if told:
            next_used = [standings[one].used for one in self._open_ranks(standings)]
            if any(it.is_ready and not it.is_told for it in standings.values()):
                next_used = []
            elif not any(it.is_ready for it in told):
                next_used = [max(it.most_used for it in told)]
            self.clock = max(self.clock or 0, min(next_used, default=0), *(it.clock for it in told))
        elif self.clock is None and standings:
            self.clock = max(it.clock for it in standings.values())

    def view_from(self, shard: int) -> dict[str, Any]:
        """The other shards, as a call to this one takes them."""
        others = [it for number, it in list(self._standings.items()) if number != shard]
        sums = map(sum, zip([0] * len(_SUMMED), *(it[_SUMMED_AT] for it in others), strict=True))
        view: dict[str, Any] = dict(zip(_SUMMED, sums, strict=True))
        return view if self.clock is None else view | {"clock": self.clock}

    def claims_beside(self, shard: int) -> Counter[str]:
        """How many tasks run under each claim on kept slots, on the other shards."""
        running: Counter[str] = Counter()
        for number, it in list(self._standings.items()):
            if number != shard:
                running.update({name: totals["running"] for name, totals in it.claims.items()})
        return running

    def choose(self, tries: Tries, with_endings: Collection[int]) -> Turn | None:
        """A shard that has endings is called in any case, so it is asked before the best."""
        ranks = self._open_ranks()
        for shard in self._candidates(tries, with_endings, ranks):
            others = {number: rank for number, rank in ranks.items() if number != shard}
            # An old rank is most likely too low. One from this round can be trusted.
            fresh = [rank for number, rank in others.items() if number in tries.asked]
            limit = min(fresh or others.values(), default=None)
            # A woken shard that is yet to be asked may have a tenant that is level with the clock.
            is_first = any(one != shard and one not in tries.asked for one in list(self.woken))
            return Turn(shard, self.clock if is_first else limit)
        ready = {
            shard: it.rank
            for shard, it in list(self._standings.items())
            if it.is_ready and tries.in_vain[shard] <= _MOST_VAIN_CALLS and not tries.is_kept_back
        }
        return Turn(min(ready, key=ready.__getitem__), insists=True) if ready else None

    def _candidates(
        self, tries: Tries, with_endings: Collection[int], ranks: dict[int, float]
    ) -> Iterator[int]:
        yield from (
            shard for shard in [*list(self.woken), *with_endings] if shard not in tries.asked
        )
        if tries.is_kept_back:
            for shard, it in sorted(self._standings.items(), key=lambda row: row[1].rank):
                if not tries.in_vain[shard] and any(one["ready"] for one in it.claims.values()):
                    yield shard
        else:
            by_rank = sorted(ranks, key=ranks.__getitem__)
            yield from (shard for shard in by_rank if tries.in_vain[shard] < _MOST_VAIN_CALLS)

    def _open_ranks(self, standings: dict[int, Standing] | None = None) -> dict[int, float]:
        """Of the shards that may have a tenant below its share of the slots."""
        standings = standings or dict(self._standings)
        slots, weight, bystanders, bystander_weight = 1.0, 0.0, 0.0, 0.0
        for it in standings.values():
            slots, weight = slots + it.running, weight + it.weight
            bystanders += it.bystanders
            bystander_weight += it.bystander_weight
        if weight <= 0:
            return {}
        # `fairness/choosing.lua` decides. This only spares a call that it would refuse.
        share = max(slots / weight, (slots + bystanders) / (weight + bystander_weight))
        return {
            shard: it.rank
            for shard, it in standings.items()
            if it.is_ready and it.is_told and it.level < share * _ROUNDING
        }
