"""`WorkerCalls` on a Cluster: each goes to the shards that it concerns."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fairqueue._broker import leasing
from fairqueue._broker.across.fetching import Fetcher
from fairqueue._broker.across.shards import Shards
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE
from fairqueue._broker.figures import Figures
from fairqueue._broker.leasing import Ending, Fetched, Keeping, QueueList, Swept, WorkerInfo
from fairqueue._broker.worker_calls import WorkerCalls

# How long a worker that stops waits for a shard that has yet to hear of a task's end.
_LAST_TRIES_S, _LAST_TRIES_EVERY_S = 3.0, 0.1


class Listeners(NamedTuple):
    # Queues that have reports, and on which shard.
    on_reports: Callable[[list[str], int], None] = lambda queues, shard: None
    # A fetch may now find what the last did not.
    on_work: Callable[[], None] = lambda: None
    on_letters: Callable[[], None] = lambda: None


class ShardedCalls(WorkerCalls):
    """The consumer's thread fetches, and the heartbeat's renews, sweeps and keeps slots."""

    def __init__(self, broker: Broker, worker_id: str, listeners: Listeners) -> None:
        super().__init__(broker, worker_id)
        self.shards = Shards(broker, listeners.on_letters)
        self.fetcher = Fetcher(self.shards, worker_id, listeners.on_reports)
        # Notified after each fetch for a free slot, which `rounds` counts.
        self.fetched, self.rounds = threading.Condition(), 0
        # The last fetch left a slot free.
        self.is_starved = False
        self._listeners = listeners
        # By shard: what it was last told of this worker, its last sweep, and when it wants another.
        self._told: dict[int, WorkerInfo] = {}
        self._swept: dict[int, Swept] = {}
        self._sweep_by: dict[int, float] = {}
        # What the heartbeat last told the queues that keep slots, and for how long that holds.
        self._keeping: Keeping | None = None
        self._kept_for_s = broker.policy().lease

    def fetch(
        self,
        number: int,
        free: int,
        queues: QueueList | Sequence[str],
        endings: Iterable[Ending] = (),
        *,
        strict: bool = False,
        keeping: Keeping | None = None,
    ) -> Fetched:
        names = queues.names if isinstance(queues, QueueList) else queues
        if keeping and free:
            # It claims all of its slots first, or several workers would count on each other's.
            self._count_slots(keeping, keeping.slots)
        got = self.fetcher.fetch(
            *(number, free, names if strict else sorted(names), list(endings)),
            strict=strict,
            keeping=keeping,
        )
        if (
            keeping
            and self._count_slots(keeping, len(self.fetcher.running))
            and len(got.tasks) < free
        ):
            self._listeners.on_work()
        if free:
            with self.fetched:
                self.is_starved, self.rounds = len(got.tasks) < free, self.rounds + 1
                self.fetched.notify_all()
        return got

    def renew(self, running_us: Sequence[tuple[str, int]]) -> list[str]:
        by_shard, holds, gone = defaultdict(list), [], []
        for lease, took_us in running_us:
            if task := self.fetcher.running.get(lease):
                by_shard[task.shard].append((lease, took_us))
                holds += [(task.hold, took_us)] if task.hold else []
        for number in filter(by_shard.__contains__, self.shards.numbers_up()):
            with self.shards.trying(number) as shard:
                gone += leasing.renew(shard, self.worker_id, by_shard[number])
        self.fetcher.holds.renew(holds)
        return gone

    def set_repeatable(self, lease: str, repeatable: bool) -> bool:
        task = self.fetcher.running.get(lease)
        return bool(task and leasing.set_repeatable(self.shards.all[task.shard], lease, repeatable))

    def sweep(
        self,
        info: WorkerInfo,
        lasts_s: float,
        *,
        held: int = 0,
        replaces: WorkerInfo | None = None,
        insisted: Iterable[str] = (),
        queue_list: QueueList | None = None,
        is_regular: bool = True,
    ) -> Swept:
        now_s, insisted = (self.broker.clock or time.monotonic)(), list(insisted)
        seen: set[str] = set()
        for number in self.shards.numbers_up():
            if is_regular or self._sweep_by.get(number, 0) <= now_s + 0.001:
                with self.shards.trying(number) as shard:
                    swept = self._sweep_shard(shard, info, lasts_s, insisted)
                    again_s = math.inf if swept.again_in_s is None else swept.again_in_s
                    self._sweep_by[number] = now_s + again_s
                    seen.update(swept.oldest)
                    self.fetcher.survey(number, info.queues, self._keeping)
        if self.fetcher.needs_call(info.queues, has_free_slot=self.is_starved):
            self._listeners.on_work()
        by = min((self._sweep_by.get(one, 0) for one in self.shards.numbers_up()), default=math.inf)
        counts = (swept.worker_count for swept in self._swept.values())
        merged = Swept(
            None if by == math.inf else max(0, by - now_s), max(counts, default=1), [], {}, [], {}
        )
        for queue in seen:
            self._add_latest(merged, queue)
        return merged

    def keep_slots(self, keeping: Keeping, lasts_s: float) -> None:
        if keeping.queues:
            self._keeping, self._kept_for_s = keeping if keeping.slots else None, lasts_s
        if self._count_slots(keeping, len(self.fetcher.running)) and self.is_starved:
            self._listeners.on_work()

    def send_figures(self, figures: Figures) -> None:
        with contextlib.suppress(*UNREACHABLE):  # The next sweep finds which shard is down.
            figures.send(self.shards.broker, self.shards.down)

    def sign_off(self, info: WorkerInfo) -> None:
        self._send_the_rest()
        for number in filter(self._told.__contains__, self.shards.numbers_up()):
            with self.shards.trying(number) as shard:
                leasing.sign_off(shard, self._told[number])

    def hand_over_timers(self, queues: Sequence[str]) -> None:
        """Wakes an idle worker for each timer that this one has had no slot for."""
        for number, queue in self.fetcher.take_missed_timers(queues):
            if self.shards.is_up(number):
                with self.shards.trying(number) as shard:
                    leasing.pass_on(shard, shard.keys.queue(queue, "wake").encode())

    def probe(self) -> None:
        """Looks for the shards that are down."""
        back = self.shards.probe()
        for number in back:
            self._sweep_by[number] = 0
            if told := next(iter(list(self._told.values())), None):
                self.fetcher.survey(number, told.queues, self._keeping)
        if back:
            self._listeners.on_work()

    def _send_the_rest(self) -> None:
        """A shard that is moving is soon back, and would take a finished task for a lost one."""
        fetcher, until = self.fetcher, time.monotonic() + _LAST_TRIES_S
        while (any(fetcher.endings) or fetcher.holds.has_releases) and time.monotonic() < until:
            time.sleep(_LAST_TRIES_EVERY_S)
            self.shards.probe()
            fetcher.fetch(0, 0, (), (), strict=False, keeping=None)
        self.shards.carry_letters()

    def _count_slots(self, keeping: Keeping, in_use: int) -> bool:
        """Each queue has its workers' slots at its home. Returns whether others' have changed."""
        before, by_home = dict(self.fetcher.others_slots), defaultdict(list)
        for queue in keeping.queues:
            by_home[self.broker.home_of(queue).number].append(queue)
        for number in filter(by_home.__contains__, self.shards.numbers_up()):
            with self.shards.trying(number) as home:
                some = keeping._replace(queues=by_home[number])
                others = leasing.keep_slots(home, self.worker_id, some, self._kept_for_s, in_use)
                self.fetcher.others_slots.update(others)
        return self.fetcher.others_slots != before

    def _sweep_shard(
        self, shard: Broker, info: WorkerInfo, lasts_s: float, insisted: list[str]
    ) -> Swept:
        number, fetcher = shard.number, self.fetcher
        settled, known = fetcher.settled_number, fetcher.leases[number].copy()
        told = self._told.get(number)
        if info != told:
            leasing.recheck(shard, info.queues)
        swept = leasing.sweep(
            shard, info, lasts_s, held=len(known), replaces=told, insisted=insisted
        )
        # A queue that could not be swept though it was insisted on has nothing here.
        earlier = self._swept.get(number, swept)
        ages = {
            queue: it for queue, it in earlier.own_alert_ages.items() if queue not in swept.oldest
        }
        oldest = {queue: it for queue, it in earlier.oldest.items() if queue not in insisted}
        self._told[number], self._swept[number] = (
            info,
            swept._replace(
                oldest=oldest | swept.oldest, own_alert_ages=ages | swept.own_alert_ages
            ),
        )
        # A fetch granted these after this worker had given up on it.
        for lease in swept.lease_ids:
            if lease not in known and int(leasing.number_of(lease)) < settled:
                fetcher.endings[number].append(Ending(lease, "unstarted"))
        if swept.reporting:
            self._listeners.on_reports(swept.reporting, number)
        return swept

    def _add_latest(self, merged: Swept, queue: str) -> None:
        """A task that is past its tenant's own `alert_age`, or else the oldest."""
        latest = max(
            (swept for swept in self._swept.values() if queue in swept.oldest),
            key=lambda swept: (queue in swept.own_alert_ages, swept.oldest[queue]),
        )
        merged.oldest[queue] = latest.oldest[queue]
        if queue in latest.own_alert_ages:
            merged.own_alert_ages[queue] = latest.own_alert_ages[queue]
