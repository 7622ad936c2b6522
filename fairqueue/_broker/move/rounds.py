"""A move, as rounds in which its jobs take turns."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fairqueue._broker import mail
from fairqueue._broker.broker import Broker
from fairqueue._broker.move import jobs
from fairqueue._broker.move.carrier import Carrier
from fairqueue._broker.move.jobs import Job
from fairqueue._broker.move.results import Results
from fairqueue._broker.move.settings import Settings
from fairqueue._broker.move.stores import Held, MoveError, Store, survey
from fairqueue._broker.names import escape
from fairqueue._broker.upgrade import figures as old_figures
from fairqueue._broker.upgrade import mover

# The source starts no task for this long after a round has begun, so a killed move frees it.
STOPPED_S = 5
_ROUND_S = 0.5
# A chore rests for this many times as long as it has worked, so a long scan comes seldom.
_REST = 20
# Tasks wait for these, and a lease is reaped only while something sweeps several times a lease.
_RESTLESS = ("upkeep", "layout 1")


class Left(NamedTuple):
    """What the source still holds."""

    waiting: int = 0
    running: int = 0
    unreported: int = 0

    def __bool__(self) -> bool:
        return any(self)


@dataclass
class _Turn:
    job: Job
    worked_s: float = 0


class Move:
    """Call `begin`, then `round` until nothing is left and `settle` agrees, and then `end`."""

    def __init__(self, source: Store, target: Store) -> None:
        _check(source, target)
        self.source, self.target = source, target
        self.settings = Settings(source, target)
        self.left = Left()
        # Whether the last round moved every task that could leave.
        self.has_caught_up = False
        self.waits_for_fan_out = False
        # When a task was last sent to the source, as far as a round has seen, on its clock.
        self.produced_at_ms = 0
        self._carrier = Carrier(source, target)
        self._chores = self._list_chores()
        # By name: the jobs that are under way, the next to work first; and when each chore is due.
        self._turns: dict[str, _Turn] = {}
        self._due: dict[str, float] = {}
        self._is_reversing = bool(target.to)

    @property
    def carried(self) -> Counter[str]:
        return self._carrier.carried

    def begin(self) -> Job:
        """Copies all but the tasks, while the old workers still work."""
        source, target = self.source, self.target
        if self._is_reversing:
            target.on_each_shard("reverse")
            Carrier(target, source).empty_journals()
        for shard in source.broker.shards:
            if not shard.run("move_step", "begin", target.id, target.name):
                raise MoveError(f"Another move from {source.name} has just begun.")
        self._carrier.empty_journals()
        for queue in [] if source.broker.is_sharded else mover.old_queue_names(source.broker):
            mover.move_queue(source.broker, queue)
        yield from self.settings.plans()
        for name, chore in self._chores.items():
            began = time.monotonic()
            yield from chore()
            self._rest(name, time.monotonic() - began)

    def round(self) -> None:
        """About half a second of work at most."""
        self._stop_starts()
        now = time.monotonic()
        for name, chore in self._chores.items():
            if name not in self._turns and now >= self._due[name]:
                self._turns[name] = _Turn(chore())
        for shard, held in self._survey():
            for name, job in self._jobs_for(shard, held):
                self._turns.setdefault(f"{name} {shard.number} {held.queue}", _Turn(job))
        had_any, ends_at = bool(self.left), time.monotonic() + _ROUND_S
        while self._turns and time.monotonic() < ends_at:
            self._take_turn()
        self.has_caught_up = self._turns.keys() <= self._chores.keys()
        if had_any:
            self._survey()

    def settle(self) -> bool:
        """Does every chore from its start. Returns whether the source then holds nothing."""
        renewed_at = time.monotonic()
        for name, chore in self._chores.items():
            self._turns.pop(name, None)
            for _ in chore():
                if time.monotonic() - renewed_at > _ROUND_S:
                    self._stop_starts()
                    renewed_at = time.monotonic()
        self._carrier.empty_journals()
        had_any = bool(self.left)
        # Twice, since a task may have ended on one shard after sending its next step to another.
        self._survey()
        if not (had_any or self.left) and self._is_reversing:
            self.target.end_move()
            self._is_reversing = False
        return not (had_any or self.left)

    def end(self) -> None:
        """For a source that has settled."""
        self.source.end_move()

    def pause(self) -> None:
        """Lets the source start tasks at once, but for those behind a key that has moved."""
        self._carrier.empty_journals()
        self.waits_for_fan_out = any(self.source.on_each_shard("stop", 0))

    def _list_chores(self) -> dict[str, Callable[[], Job]]:
        source, settings, carrier = self.source.broker, self.settings, self._carrier
        chores: dict[str, Callable[[], Job]] = {
            "tenants": settings.tenants,
            "queues": settings.queues,
            "resources": settings.resources,
            "layout 1": partial(jobs.layout_1, source),
            # Every shard is told of each revoke.
            "revokes": jobs.Revokes(source.shards[0], self.target.broker).copy,
        }
        of_shard: dict[str, Callable[[Broker], Callable[[], Job]]] = {
            "upkeep": lambda shard: partial(jobs.upkeep, shard),
            "meters": lambda shard: partial(jobs.meters, carrier, shard),
            "usage": lambda shard: partial(jobs.everything, carrier, shard, "usage"),
            "results": lambda shard: Results(shard, self.target.broker).copy,
            "dead": lambda shard: partial(jobs.everything, carrier, shard, "dead"),
        }
        for name, make in of_shard.items():
            chores[name] = partial(_in_turn, list(map(make, source.shards)))
        return chores

    def _jobs_for(self, shard: Broker, held: Held) -> Iterable[tuple[str, Job]]:
        if held.queued:
            yield "queued", jobs.queued_tasks(self._carrier, shard, held.queue)
        if held.scheduled:
            yield "scheduled", jobs.scheduled_tasks(self._carrier, shard, held.queue)
        if held.reports:
            yield "reports", jobs.everything(self._carrier, shard, "reports", escape(held.queue))

    def _take_turn(self) -> None:
        name = next(iter(self._turns))
        turn, began = self._turns.pop(name), time.monotonic()
        is_over = next(turn.job, True)
        turn.worked_s += time.monotonic() - began
        if not is_over:
            self._turns[name] = turn
        elif name in self._chores:
            self._rest(name, turn.worked_s)

    def _rest(self, name: str, worked_s: float) -> None:
        self._due[name] = time.monotonic() + (0 if name in _RESTLESS else _REST * worked_s)

    def _stop_starts(self) -> None:
        self.waits_for_fan_out = any(self.source.on_each_shard("stop", STOPPED_S * 1000))

    def _survey(self) -> list[tuple[Broker, Held]]:
        source = self.source.broker
        mail.carry_all(source)
        found = [(shard, held) for shard in source.shards for held in survey(shard)]
        all_held = [held for _, held in found]
        old = _left_in_layout_1(source)
        self.left = Left(
            old.waiting + sum(held.queued + held.scheduled + held.staged for held in all_held),
            old.running + sum(held.running for held in all_held),
            sum(held.reports for held in all_held),
        )
        self.produced_at_ms = max([self.produced_at_ms, *(h.produced_at_ms for h in all_held)])
        return found


def _in_turn(chores: list[Callable[[], Job]]) -> Job:
    for chore in chores:
        yield from chore()


def _left_in_layout_1(broker: Broker) -> Left:
    if broker.is_sharded or not (queues := mover.old_queue_names(broker)):
        return Left()
    waiting = sum(old_figures.count_waiting(broker, queue, None) for queue in queues)
    return Left(waiting, broker.read(("ZCARD", mover.old_key(broker, "lease-times")))[1])


def _check(source: Store, target: Store) -> None:
    if source.id == target.id:
        raise MoveError(
            f"{source.name} and {target.name} are the same store, or one is a replica or a copy "
            "of the other. Name another server, database or global_keyprefix."
        )
    for store, other in ((source, target), (target, source)):
        if store.to not in ("", other.id):
            raise MoveError(
                f"A move from {store.name} to another store, at {store.to_name}, is unfinished. "
                "Run that one again first. If that store or its data is gone for good, run "
                f"`fairqueue move --abandon --from` with the URL of {store.name}."
            )
    if source.is_reversed:
        raise MoveError(
            f"A move back from {target.name} to {source.name} is unfinished. "
            "Run that one again first."
        )
    if target.is_running:
        raise MoveError(
            f"A move out of {target.name} is running, or was killed under {STOPPED_S} seconds "
            "ago. Stop it, and then run this again."
        )


def abandon(store: Store) -> int:
    """Gives up an unfinished move. Returns how many tasks it took back from the journal."""
    if store.is_running:
        raise MoveError(f"A move out of {store.name} is running. Stop it first.")
    carrier = Carrier(store, store, addressed_to=store.to)
    carrier.empty_journals()
    store.end_move()
    return carrier.carried["task"]
