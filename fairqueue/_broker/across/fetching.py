"""Fills a worker's free slots from the shards, and tells each shard of its tasks' ends.

One `Fetcher.fetch` is a round of calls. It picks a queue, `turns.py` picks a shard, and the shard
starts tasks or declines. Or it gives a request for resources: `holds.py` goes to their homes, and
the next call brings the answer. Every reply says how the shard stands now, which decides the next
pick. Endings go with whichever call reaches their shard first. A survey is a call with no slot.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fairqueue._broker import leasing
from fairqueue._broker.across import calls
from fairqueue._broker.across.holds import Hold, Holds
from fairqueue._broker.across.shards import Backlog, Shards
from fairqueue._broker.across.turns import Tries, Turn, Turns, note_due, take_due
from fairqueue._broker.leasing import CALL_LEASES, MOST_NAMED_QUEUES, Ending, Fetched, Keeping
from fairqueue._broker.names import escape
from fairqueue._broker.tasks import StoredTask

# After this many calls a round ends, so that the worker's loop can start what it has. One that has
# achieved nothing goes on, since the next would only repeat it. `Tries` limits its calls.
_MOST_CALLS = 48
_QUEUES_A_CALL = 100
# A worker with a free slot has fetched by this long after a timer.
_MISSED_AFTER_S = 0.01


class Running(NamedTuple):
    shard: int
    queue: str
    hold: Hold | None


@dataclass
class _Round:
    """The calls for one lot of free slots."""

    number: int = 0
    free: int = 0
    queues: Sequence[str] = ()
    keeping: Keeping | None = None
    tasks: list[StoredTask] = field(default_factory=list)
    # By queue, the shards that have endings of its tasks to hear.
    ended: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    # The shards that have failed a call. They may have granted its leases, so they get no more.
    failed: set[int] = field(default_factory=set)
    calls: int = 0
    has_had_request: bool = False
    now_ms: int = 0

    @property
    def left(self) -> int:
        is_long = self.calls >= _MOST_CALLS and (self.tasks or self.has_had_request)
        return 0 if is_long else self.free - len(self.tasks)


class Fetcher:
    """One thread asks for tasks. Any may send endings, survey a shard or wake one."""

    def __init__(
        self, shards: Shards, worker_id: str, on_reports: Callable[[list[str], int], None]
    ) -> None:
        self.holds = Holds(shards, worker_id)
        self.running: dict[str, Running] = {}
        # For each shard: the leases that it may still count, and the endings that it must hear.
        self.leases: list[set[str]] = [set() for _ in shards.all]
        self.endings = [Backlog[Ending]() for _ in shards.all]
        # The leases numbered below this have been granted, or never will be.
        self.settled_number = 0
        # For each queue that keeps slots: the slots and the free slots of its other workers.
        self.others_slots: dict[str, tuple[int, int]] = {}
        self._shards, self._worker_id, self._on_reports = shards, worker_id, on_reports
        self._turns: dict[str, Turns] = {}
        # When a shard's resources next need a call.
        self._due_at: dict[int, float] = {}
        self._with_suspects: set[int] = set()
        self._served: dict[str, int] = {}
        # The queues that it has looked for on every shard. None if it must look again.
        self._surveyed: set[str] | None = None

    def turns(self, queue: str) -> Turns:
        return self._turns.get(queue) or self._turns.setdefault(queue, Turns())

    def has_work(self, queues: Sequence[str]) -> bool:
        return any(self._turns[queue].has_work for queue in queues if queue in self._turns)

    def needs_call(self, queues: Sequence[str], *, has_free_slot: bool) -> bool:
        """After a survey, which may have found work, or a time at which there will be some."""
        has_timer = self._next_due_s(queues) < math.inf
        return any(self.endings) or (has_free_slot and (has_timer or self.has_work(queues)))

    def end(self, ending: Ending) -> Running | None:
        if task := self.running.pop(ending.lease_id, None):
            self.endings[task.shard].append(ending)
            if task.hold:
                self.holds.release(task.hold, *ending[1:])
        return task

    def fetch(
        self,
        number: int,
        free: int,
        queues: Sequence[str],
        endings: Sequence[Ending],
        *,
        strict: bool,
        keeping: Keeping | None,
    ) -> Fetched:
        """It raises for no shard's outage. Endings that cannot be sent wait here."""
        round_ = _Round(number, free, queues, keeping)
        for task in filter(None, map(self.end, endings)):
            round_.ended[task.queue].append(task.shard)
        self.holds.send_releases()  # A pushback must be known before its copy is asked for again.
        if free:
            self._look_around(round_, strict)
        if keeping:
            self._send_endings(round_)  # A reservation's slot is not free for all.
        if free:
            self._fill(round_, strict)
            self.settled_number = number + free
        self._send_endings(round_)
        self.holds.send_releases()
        return Fetched(round_.tasks, self._again_in_s(round_), [], round_.now_ms)

    def survey(self, shard: int, queues: Sequence[str], keeping: Keeping | None) -> None:
        """Learns how the queues stand there, and tells them the time."""
        for start in range(0, len(queues), _QUEUES_A_CALL):
            some = queues[start : start + _QUEUES_A_CALL]
            reply = self._call(_Round(keeping=keeping), Turn(shard), watched=some)
            for queue in filter(self._turns.__contains__, some):
                if not (reply and queue in reply.standings):
                    self._turns[queue].forget(shard, keeps_timer=bool(reply))
                if self._turns[queue].clock is not None:  # A fetch sets it, from all the shards.
                    self._turns[queue].advance_clock()

    def take_missed_timers(self, queues: Sequence[str]) -> list[tuple[int, str]]:
        """The shards and queues whose time has passed with no fetch. A backlog needs no timer."""
        by_s = self._now_s() - _MISSED_AFTER_S
        missed = [(shard, queues[0]) for shard in take_due(self._due_at, by_s)]
        for shard, queue in missed:
            self.turns(queue).wake(shard)
        for queue in queues:
            if (turns := self._turns.get(queue)) and not turns.has_backlog:
                missed += [(shard, queue) for shard in turns.wake_those_due(by_s)]
        return missed

    def _now_s(self) -> float:
        return (self._shards.broker.clock or time.monotonic)()

    def _look_around(self, round_: _Round, strict: bool) -> None:
        """Surveys the shards of which it knows too little to choose."""
        queues, shards = round_.queues, set[int]()
        if set(queues) != self._surveyed:
            self._surveyed, shards = set(queues), set(self._shards.numbers_up())
        elif strict and len(queues) > 1 and not self.has_work(queues):
            # It has heard no news while it was full, and an earlier queue may have work now.
            shards = shards.union(*round_.ended.values())
        for shard in filter(self._shards.is_up, sorted(shards)):
            self.survey(shard, queues, round_.keeping)

    def _fill(self, round_: _Round, strict: bool) -> None:
        now_s = self._now_s()
        for shard in take_due(self._due_at, now_s):
            self.turns(round_.queues[0]).wake(shard)
        tries = {}
        for queue in round_.queues:
            if turns := self._turns.get(queue):
                turns.wake_those_due(now_s)
                if queue in round_.ended or turns.has_work:
                    tries[queue] = Tries()
        while tries and round_.left:
            queue = next(iter(tries)) if strict else min(tries, key=self._last_served)
            wanted = round_.left if strict else -(-round_.left // len(tries))
            # A shard cannot compare its claims on kept slots with others', so it gets one.
            wanted = 1 if round_.keeping else wanted
            if not self._take_turn(round_, queue, tries[queue], wanted):
                del tries[queue]

    def _last_served(self, queue: str) -> int:
        return self._served.get(queue, -1)

    def _take_turn(self, round_: _Round, queue: str, tries: Tries, wanted: int) -> bool:
        """Returns False if no shard is left to ask."""
        turns, before = self._turns[queue], len(round_.tasks)
        for shard in list(self._shards.down):
            turns.forget(shard)
            turns.woken.pop(shard, None)
            tries.asked.add(shard)
        turns.advance_clock()
        ended = [shard for shard in round_.ended.get(queue, ()) if self.endings[shard]]
        if not (turn := turns.choose(tries, ended)):
            return False
        turns.woken.pop(turn.shard, None)
        tries.asked.add(turn.shard)
        reply = first = self._call(round_, turn, queue=queue, free=wanted)
        while reply and reply.request:
            round_.has_had_request = True
            # The call that brings the answer starts no other task once the round is long.
            answer, free = self.holds.take(reply.request), before + wanted - len(round_.tasks)
            source = queue if round_.left else ""
            reply = self._call(round_, turn, queue=source, free=free, answer=answer)
        if len(round_.tasks) > before:
            self._served[queue] = round_.number + len(round_.tasks)
        elif not (first and first.request):
            tries.in_vain[turn.shard] += 1 + turn.insists * CALL_LEASES
        tries.is_kept_back |= bool(reply and reply.is_kept_back)
        return True

    def _send_endings(self, round_: _Round) -> None:
        for shard, backlog in enumerate(self.endings):
            while backlog and self._shards.is_up(shard):
                self._call(round_, Turn(shard))

    def _call(
        self,
        round_: _Round,
        turn: Turn,
        *,
        queue: str = "",
        free: int = 0,
        watched: Sequence[str] = (),
        answer: dict[str, Any] | None = None,
    ) -> calls.Reply | None:
        """None if the shard is down."""
        shard, number, reply = turn.shard, round_.number + len(round_.tasks), None
        hold, free = answer and answer.get("hold"), 0 if shard in round_.failed else free
        if round_.queues and len(round_.queues) <= MOST_NAMED_QUEUES:
            watched = round_.queues
        view = self._view(turn, {queue, *watched}, round_.keeping)
        round_.calls += 1
        ids = [leasing.lease_id(self._worker_id, number + offset) for offset in range(free)]
        try:
            with self._shards.trying(shard) as at, self.endings[shard].taking(CALL_LEASES) as ends:
                reply = calls.fetch(
                    *(at, self._worker_id),
                    view=view | {"answer": answer} if answer else view,
                    watched=watched,
                    endings=ends,
                    queue=queue,
                    number=number,
                    free=free,
                )
        finally:
            if hold and not (reply and reply.has_used_hold):
                self.holds.release(hold, "unused")
            if not reply:
                round_.failed.add(shard)
                # If only the reply was lost, the shard has granted these leases.
                self.endings[shard].extend(Ending(lease, "unstarted") for lease in ids)
        if reply:
            self.leases[shard].difference_update(ending.lease_id for ending in ends)
            for lease, task in zip(ids, reply.tasks, strict=False):
                is_holder = reply.has_used_hold and lease == ids[0]
                self.running[lease] = Running(shard, task.queue, hold if is_holder else None)
                self.leases[shard].add(lease)
            round_.tasks += reply.tasks
            round_.now_ms = reply.now_ms
            # A survey runs on another thread, so a later fetch's reply may have come first.
            self._note(shard, reply, may_be_old=not round_.queues)
        return reply

    def _view(self, turn: Turn, queues: set[str], keeping: Keeping | None) -> dict[str, Any]:
        known = filter(self._turns.__contains__, queues)
        view: dict[str, Any] = {
            "queues": {escape(name): self._turns[name].view_from(turn.shard) for name in known}
        }
        if turn.limit is not None:
            view["limit"] = turn.limit
        if self._with_suspects - {turn.shard}:
            view["has_suspect"] = True
        if turn.insists:
            view["insists"] = True
        if keeping:
            view["kept"] = [self._kept(name, keeping, turn.shard) for name in keeping.queues]
        return view

    def _kept(self, queue: str, keeping: Keeping, shard: int) -> dict[str, Any]:
        room, free = self.others_slots.get(queue, (0, 0))
        own_free = max(0, keeping.slots - len(self.running))
        counts = {"room": room + keeping.slots, "free": free + own_free, "own_free": own_free}
        return {
            "name": escape(queue),
            "elsewhere": self.turns(queue).claims_beside(shard),
            **counts,
        }

    def _note(self, shard: int, reply: calls.Reply, *, may_be_old: bool) -> None:
        now_s = self._now_s()
        for queue, standing in reply.standings.items():
            self.turns(queue).note(shard, standing, now_s, may_be_old)
        note_due(self._due_at, shard, reply.again_ms, now_s, may_be_old)
        if reply.has_suspect:
            self._with_suspects.add(shard)
        elif shard in self._with_suspects:
            self._with_suspects.discard(shard)
            self._surveyed = None  # The other shards have left their suspects out until now.
        if reply.reporting:
            self._on_reports(reply.reporting, shard)
        self._shards.post(shard, reply.letters)

    def _again_in_s(self, round_: _Round) -> float | None:
        if len(round_.tasks) == round_.free:
            return None
        is_back = any(map(self._shards.is_up, round_.failed))
        if not round_.left or self._surveyed is None or is_back:
            return 0
        at_s = self._next_due_s(round_.queues)
        return None if at_s == math.inf else max(0, at_s - self._now_s())

    def _next_due_s(self, queues: Sequence[str]) -> float:
        own = (self._turns[queue].next_due_s for queue in queues if queue in self._turns)
        return min([*own, *list(self._due_at.values())], default=math.inf)
