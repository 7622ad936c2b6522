"""Replays a trace through the real scripts, with a clock that jumps from event to event."""

from __future__ import annotations

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import redis

from fairqueue._broker import leasing, reports
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Client, PoolServer
from fairqueue._broker.leasing import CALL_LEASES, Ending, Keeping, WorkerInfo
from fairqueue._broker.local import LocalServer
from fairqueue._broker.publishing import Batch
from fairqueue._broker.tasks import NewTask
from fairqueue._policy.fields import UNLIMITED
from fairqueue._policy.model import Policy, QueuePolicy, TenantPolicy
from fairqueue._policy.units import MAX_DURATION_S
from fairqueue._simulation.plan import Fate, Pool, changed
from fairqueue._simulation.trace import Trace

# This often, a busy worker charges tenants for their running tasks and drops what has expired.
_HEARTBEAT_US = 1_000_000
# Charging is most of a replay's work, so this fraction of a running task's time may be charged
# late. That changes nothing for tasks of under 16 heartbeats.
_CHARGE_LAG = 1 / 16
# A stock list is one line with no limits. No real tenant has this id, since a trace is text.
_STOCK_TENANT = "\0stock"


class _Running(NamedTuple):
    ends_us: int
    lease_id: str
    started_us: int
    # Its queue and its tenant.
    line: tuple[str, str]


class _Worker:
    def __init__(self, name: str, pool: Pool) -> None:
        self.info = WorkerInfo(name, name, pool.slots, pool.queues, "")
        self.queues = deque(pool.queues)
        # Each fetch lists these slots. No other worker's `keep_slots` ever takes them for silent.
        self.keeping = Keeping(pool.slots, pool.keeping) if pool.keeping else None
        self.running: list[_Running] = []  # A heap.
        self.leases_named = self.waiting = 0
        # When to fetch again, even if no task is sent or finishes before then.
        self.again_us: float = math.inf

    def next_event_us(self) -> float:
        return min(self.again_us, self.running[0].ends_us if self.running else math.inf)


def _for_replay(policy: Policy) -> Policy:
    unlimited = dict.fromkeys(("max_queued", "max_running", "rate", "quota"), UNLIMITED)
    stock = changed(QueuePolicy(), max_queued=10**12, enabled=False)
    return changed(
        policy,
        tenants=policy.tenants | {_STOCK_TENANT: changed(TenantPolicy(), **unlimited)},
        queues={name: q if q.enabled else stock for name, q in policy.queues.items()},
        # No worker is lost here, however far the clock jumps.
        lease=MAX_DURATION_S,
        # Nothing reads it, and quotas are counted apart from it.
        keep_usage=0,
    )


class _Replay:
    def __init__(self, trace: Trace, policy: Policy, pools: list[Pool], client: Client) -> None:
        self.fates: dict[int, Fate] = {}
        self._tasks, self._policy = trace.tasks, _for_replay(policy)
        self._now_us = self._beat_us = self._arrived = 0
        self._begins_at_us = trace.begins_at_s * 10**6
        self._broker = Broker(
            client, lambda: self._policy, lambda: (self._begins_at_us + self._now_us) / 1e6
        )
        self._workers = [_Worker(f"w{number}", pool) for number, pool in enumerate(pools)]
        self._worker_of = {queue: worker for worker in self._workers for queue in worker.queues}
        self._backlogs: Counter[tuple[str, str]] = Counter()
        self._member_backlogs: Counter[tuple[str, str, str | None]] = Counter()
        self._with_members = {(task.queue, task.tenant) for task in trace.tasks if task.member}
        self._waiting_in: Counter[str] = Counter()
        self._charged_us: dict[str, int] = {}
        self._can_expire = any(task.deadline_us is not None for task in trace.tasks) or any(
            queue.max_wait for queue in policy.queues.values()
        )

    def step(self) -> None:
        """Moves to the next instant at which anything happens, and does all of it."""
        tasks = self._tasks
        sent_us = tasks[self._arrived].sent_us if self._arrived < len(tasks) else math.inf
        pull_us = min(worker.next_event_us() for worker in self._workers)
        next_us = min(sent_us, pull_us)
        if next_us == math.inf:
            raise RuntimeError(f"the broker never started {len(tasks) - len(self.fates)} tasks")
        self._now_us = int(next_us)
        # A heartbeat matters only before a choice between tenants. A later one charges the same.
        if next_us == pull_us and any(worker.waiting for worker in self._workers):
            self._beat()
        while self._arrived < len(tasks) and tasks[self._arrived].sent_us == next_us:
            self._publish(self._arrived)
            self._arrived += 1
        for worker in self._workers:
            if worker.next_event_us() <= next_us:
                self._pull(worker)

    def _beat(self) -> None:
        """Does at once what all the heartbeats since the last event would have done."""
        beat_us = self._now_us - self._now_us % _HEARTBEAT_US
        if beat_us == self._beat_us:
            return
        self._beat_us, now_us, self._now_us = beat_us, self._now_us, beat_us
        for worker in self._workers:
            charges = []
            # Time used while nobody waits leaves no debt. Charged late, it would, so it never lags.
            is_contended = all(self._waiting_in[queue] for queue in worker.queues)
            for task in worker.running:
                run_us = beat_us - task.started_us
                # Members are in debt to each other only for time in which their tenant waited.
                is_alone = task.line in self._with_members and not self._backlogs[task.line]
                lag_us = run_us * _CHARGE_LAG if is_contended and not is_alone else 0
                if run_us - self._charged_us.get(task.lease_id, 0) > max(0, lag_us):
                    self._charged_us[task.lease_id] = run_us
                    charges.append((task.lease_id, run_us))
            leasing.renew(self._broker, worker.info.worker_id, charges)
        for worker in self._workers:
            insisted = worker.info.queues
            while self._can_expire and worker.waiting:
                swept, insisted = leasing.sweep(self._broker, worker.info, 1, insisted=insisted), ()
                self._note_expired(swept.reporting)
                if swept.again_in_s != 0:
                    break
        self._now_us = now_us

    def _publish(self, index: int) -> None:
        task = self._tasks[index]
        worker = self._worker_of[task.queue]
        has_room = len(worker.running) < worker.info.slots
        # A task that only joins its owner's backlog does not need the charges to be up to date.
        backlog = self._member_backlogs[task.queue, task.tenant, task.member]
        if has_room or self._can_expire or not backlog:
            self._beat()
        is_fair = self._policy._queue(task.queue).enabled
        tenant, member = (task.tenant, task.member) if is_fair else (_STOCK_TENANT, None)
        new_task = NewTask(task.queue, tenant, str(index), "task", cost=task.cost, member=member)
        if task.deadline_us is not None:
            new_task.inherited_ms = (self._begins_at_us + self._now_us + task.deadline_us) // 1000
        batch = Batch()
        batch.add([new_task])
        if verdict := batch.commit(self._broker, count_refusal=False):
            self.fates[index] = Fate(verdict.reason, self._now_us)
            return
        self._count_waiting(index, 1)
        if has_room:
            worker.again_us = self._now_us

    def _count_waiting(self, index: int, change: int) -> None:
        task = self._tasks[index]
        self._worker_of[task.queue].waiting += change
        self._backlogs[task.queue, task.tenant] += change
        self._member_backlogs[task.queue, task.tenant, task.member] += change
        self._waiting_in[task.queue] += change

    def _pull(self, worker: _Worker) -> None:
        now_us, running = self._now_us, worker.running
        endings: list[Ending] = []
        while running and running[0].ends_us <= now_us and len(endings) < CALL_LEASES:
            done = heapq.heappop(running)
            self._charged_us.pop(done.lease_id, None)
            endings.append(Ending(done.lease_id, "succeeded", max(1, now_us - done.started_us)))
        worker.again_us = self._fetch(worker, worker.queues, endings, worker.keeping)
        worker.queues.rotate(-1)
        if worker.keeping and len(running) < worker.info.slots:
            # Celery reads a stock list by itself, and knows nothing of kept slots.
            stock = [name for name in worker.queues if not self._policy._queue(name).enabled]
            if any(self._waiting_in[name] for name in stock):
                worker.again_us = min(worker.again_us, self._fetch(worker, stock, [], None))

    def _fetch(
        self, worker: _Worker, queues: Iterable[str], endings: list[Ending], keeping: Keeping | None
    ) -> float:
        """Starts what it can. Returns when to fetch again."""
        now_us, running, name = self._now_us, worker.running, worker.info.worker_id
        free = min(worker.info.slots - len(running), CALL_LEASES)
        fetched = leasing.fetch(
            self._broker, name, worker.leases_named, free, queues, endings, keeping=keeping
        )
        for stored in fetched.tasks:
            index, lease_id = int(stored.task_id), leasing.lease_id(name, worker.leases_named)
            ends_us = now_us + self._tasks[index].duration_us
            line = stored.queue, stored.tenant
            heapq.heappush(running, _Running(ends_us, lease_id, now_us, line))
            self.fates[index] = Fate("ran", now_us)
            worker.leases_named += 1
            self._count_waiting(index, -1)
        self._note_expired(fetched.reporting)
        if worker.waiting and len(running) < worker.info.slots:
            if len(fetched.tasks) == free:
                return now_us
            if fetched.again_in_s is not None:
                return now_us + round(fetched.again_in_s * 1e6)
        return math.inf

    def _note_expired(self, queues: list[str]) -> None:
        for queue in queues:
            # Each call names the page that it takes, and confirms the page before.
            settled, page = "", "a"
            while taken := reports.take(self._broker, queue, page, settled):
                settled, page = page, settled or "b"
                for report in taken:
                    index = int(report.name)
                    self.fates[index] = Fate("expired", self._expired_at_us(index))
                    self._count_waiting(index, -1)

    def _expired_at_us(self, index: int) -> int:
        task = self._tasks[index]
        max_wait = self._policy._queue(task.queue).max_wait
        limits = (task.deadline_us, round(max_wait * 1e6) if max_wait else None)
        return task.sent_us + min(limit for limit in limits if limit is not None)


def replay(
    trace: Trace,
    policy: Policy,
    pools: list[Pool],
    server: LocalServer,
    on_progress: Callable[[int], None] = lambda settled: None,
) -> list[Fate]:
    """Each task's fate, in the trace's order. The server must be empty."""
    client = Client(PoolServer(redis.ConnectionPool.from_url(server.url, socket_timeout=60)))
    run = _Replay(trace, policy, pools, client)
    try:
        while len(run.fates) < len(trace.tasks):
            run.step()
            on_progress(len(run.fates))
    finally:
        client.close()
    return [run.fates[index] for index in range(len(trace.tasks))]
