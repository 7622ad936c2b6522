"""Which slots are kept free, and for whom. `lua/fairness/keeping.lua` has the rule."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from fairqueue._broker import records
from fairqueue._broker.asking import Survey
from fairqueue._broker.names import escape
from fairqueue._broker.stats import Reservation, WorkerStats

_ALL_WORKERS = "*"


class _Slots(NamedTuple):
    room: int = 0
    free: int = 0


class _Keeper(NamedTuple):
    """A queue that keeps slots."""

    reservations: list[Reservation]
    # By worker id.
    slots: dict[str, _Slots]

    @property
    def total(self) -> _Slots:
        return self.slots.get(_ALL_WORKERS, _Slots())


class Kept(NamedTuple):
    """As `QueueStats` has them."""

    reservations: list[Reservation]
    idle_slots: int
    missing_slots: int

    def keeps_back(self, queue: str, claims: Container[str]) -> bool:
        """Whether slots are idle, and a tenant of `queue` with these claims may take none."""
        reserved = sum(one.wanted for one in self.reservations if one.kind != "headroom")
        return bool(self.idle_slots) and not any(
            self.idle_slots > reserved if one.kind == "headroom" else one.wanted
            for one in self.reservations
            if one.queue == queue and _claim(one.kind, one.name) in claims
        )


def _claim(kind: str, name: str | None) -> str:
    """As `lua/fairness/claims.lua` names a waiting tenant's."""
    return "new" if name is None else f"{'p' if kind == 'plan' else 't'}:{escape(name)}"


def _reservations(survey: Survey, queue: str) -> Iterator[Reservation]:
    policy = survey.broker.policy()._queue(queue)
    claims = dict(records.survey_queue(survey, queue)["claims"] or {})

    def running(claim: str) -> int:
        return int(claims[claim]["running"]) if claim in claims else 0

    if slots := policy.headroom:
        yield Reservation(queue=queue, kind="headroom", slots=slots, running=running("headroom"))
    for name, slots in policy.reserved_for_plans.items():
        count = running(_claim("plan", name))
        yield Reservation(queue=queue, kind="plan", name=name, slots=slots, running=count)
    for name, slots in policy.reserved_for_tenants.items():
        count = running(_claim("tenant", name))
        yield Reservation(queue=queue, kind="tenant", name=name, slots=slots, running=count)


def _read_keeper(survey: Survey, queue: str) -> _Keeper:
    home = survey.broker.home_of(queue)
    stored = (
        survey.ask(home, lambda it: it.read(("HGETALL", it.keys.queue(queue, "slots")))[1]) or []
    )
    slots = {
        worker_id.decode(): _Slots(*map(int, text.split()))
        for worker_id, text in zip(stored[::2], stored[1::2], strict=True)
    }
    return _Keeper([one for one in _reservations(survey, queue) if one.slots], slots)


def _is_open(keepers: list[_Keeper]) -> bool:
    """Whether a task with no claim may start on a worker that serves these queues."""
    wanted = in_use = 0
    keepers = sorted(keepers, key=lambda keeper: keeper.total.room)
    for room, group in itertools.groupby(keepers, key=lambda keeper: keeper.total.room):
        for keeper in group:
            for one in keeper.reservations:
                wanted += one.wanted
                in_use += one.running if one.kind == "headroom" else min(one.slots, one.running)
            free = keeper.total.free
        if room - free > in_use and free <= wanted:
            return False
    return True


class KeptFigures:
    """One reading of every queue that keeps slots. `workers` has the live ones, by id."""

    def __init__(self, survey: Survey, workers: Mapping[str, WorkerStats]) -> None:
        self._workers, names = workers, sorted(survey.broker.policy()._keeping_queues)
        self._keepers = {name: _read_keeper(survey, name) for name in names}
        self._served_by = {name: self._workers_of(name) for name in names}
        self._idle = {worker_id: self._idle_slots(worker_id) for worker_id in workers}

    def _workers_of(self, queue: str) -> set[str]:
        return {worker_id for worker_id, worker in self._workers.items() if queue in worker.queues}

    def _idle_slots(self, worker_id: str) -> int:
        keepers = [keeper for keeper in self._keepers.values() if worker_id in keeper.slots]
        return 0 if _is_open(keepers) else min(it.slots[worker_id].free for it in keepers)

    def of_queue(self, queue: str) -> Kept:
        if not self._keepers:
            return Kept([], 0, 0)
        own = self._workers_of(queue)
        sharing = [name for name, ids in self._served_by.items() if name == queue or ids & own]
        reservations = [one for name in sharing for one in self._keepers[name].reservations]
        missing = 0
        if own and queue in self._keepers:
            # A queue that has other workers too may find its slots among theirs.
            kept = sum(one.slots for one in reservations if self._served_by[one.queue] <= own)
            missing = max(0, kept + 1 - sum(self._workers[worker_id].slots for worker_id in own))
        return Kept(reservations, sum(self._idle[worker_id] for worker_id in own), missing)
