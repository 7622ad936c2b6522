"""Renews the worker's leases and sweeps the broker, on a thread that no task can hold up."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from celery.utils.time import rate

from fairqueue._broker.broker import Broker
from fairqueue._broker.leasing import WorkerInfo
from fairqueue._broker.rules import TaskFacts
from fairqueue._broker.worker_calls import WorkerCalls
from fairqueue._celery.worker.alarm import Alarm
from fairqueue._celery.worker.held import HeldLeases
from fairqueue._celery.worker.kept import KeptSlots
from fairqueue._celery.worker.subscription import Subscription
from fairqueue._hooks.worker import drop_local_rate_limit

logger = logging.getLogger("fairqueue")
# The most time between sweeps, for a worker that has tasks and for one that has none.
_BUSY_S, _IDLE_S = 1.0, 7.5
# In a larger fleet each worker calls less often, so that together they call about this often.
_FLEET_BEATS_A_SECOND, _SLOWEST_S = 50, 10.0
# How often it looks for a change to its policy, its queues or its slots.
_CHANGES_S = 0.25


def pace_in_fleet_of(workers: int) -> float:
    """The seconds between the beats of a worker that has tasks, if its leases last long enough."""
    return max(_BUSY_S, min(_SLOWEST_S, workers / _FLEET_BEATS_A_SECOND))


def beats_a_renewal(pace_s: float) -> int:
    """Every sweep extends the leases. A renewal also bills for them, which costs Redis more."""
    return 2 if pace_s > _IDLE_S else 1


def chores_pace(pace_s: float) -> float:
    """The seconds between chores that nothing waits for. In a small fleet, every beat has them."""
    return 3 * (pace_s - _BUSY_S)


def learn_task_facts(broker: Broker, consumer: Any) -> None:
    """Tells the broker what only a worker knows: each task's `acks_late` and `rate_limit`."""
    tasks, late = consumer.app.tasks, bool(consumer.app.conf.task_acks_late)
    rates: dict[str, float] = {}
    if broker.policy().fleet_rate_limits and not consumer.disable_rate_limits:
        rates = {name: rate(task.rate_limit) for name, task in tasks.items() if task.rate_limit}
        for name in rates:
            drop_local_rate_limit(consumer, name)
    facts = TaskFacts(
        late,
        tuple(sorted(name for name, task in tasks.items() if bool(task.acks_late) != late)),
        tuple(sorted((name, per_s) for name, per_s in rates.items() if per_s)),
    )
    if facts != broker.facts:
        if broker.facts.starts_per_second and not facts.starts_per_second:
            consumer.reset_rate_limits()
        broker.facts = facts


class Heartbeat:
    """All of it belongs to the heartbeat's thread. Others only read the public fields."""

    def __init__(
        self,
        consumer: Any,
        calls: WorkerCalls,
        *,
        subscription: Subscription,
        leases: HeldLeases,
        kept: KeptSlots,
        alarm: Alarm,
        after_sweep: Callable[[list[str]], None],
    ) -> None:
        # What the broker was last told of this worker.
        self.info: WorkerInfo | None = None
        # How long a worker with tasks leaves between beats. The intake's thread reads it.
        self.pace_s = _BUSY_S
        self._consumer, self._broker, self._subscription = consumer, calls.broker, subscription
        self._leases, self._alarm, self._after_sweep = leases, alarm, after_sweep
        self._calls, self._kept, self._beats = calls, kept, 0
        self._beat_at = self._swept_at = self._sweep_by = self._figures_sent_at = -math.inf
        # The last sweep left work for the next.
        self._is_behind = False
        # The queues that have been logged as late.
        self._late: set[str] = set()

    def step(self) -> float:
        leases, now = self._leases, time.monotonic()
        lease_s = self._broker.policy().lease
        busy_s = min(self.pace_s, lease_s / (3 if self.pace_s > _IDLE_S else 4))
        idle_s = max(busy_s, min(_IDLE_S, lease_s / 4))
        if now - self._beat_at >= busy_s:
            leases.send_endings(older_than_s=busy_s / 2)
            if self._beats % beats_a_renewal(self.pace_s) == 0:
                self._renew()
            self._beat_at, self._beats = now, self._beats + 1
            if now - self._figures_sent_at >= chores_pace(self.pace_s):
                self._figures_sent_at = now
                self._calls.send_figures(leases.figures)
        self._kept.tell(every_s=self.pace_s)
        every_s = busy_s if leases or self._late else idle_s
        info = WorkerInfo(
            leases.worker_id,
            self._consumer.hostname,
            self._subscription.slots(),
            self._subscription.queues(),
            self._broker.policy()._fingerprint,
        )
        is_regular = info != self.info or now >= self._swept_at + every_s
        if is_regular or now >= self._sweep_by:
            self._sweep(info, max(3.0, 2 * idle_s), is_regular=is_regular)
        wake_at = min(self._beat_at + busy_s, self._swept_at + every_s, self._sweep_by)
        return max(0.001, min(_CHANGES_S, wake_at - time.monotonic()))

    def _renew(self) -> None:
        leases = {lease.id: lease for lease in self._leases.snapshot()}
        running = [(name, lease.running_us()) for name, lease in leases.items()]
        for name, running_us in running:
            self._leases.count_run(leases[name], running_us)
        for name in self._calls.renew(running):
            if not leases[name].ending and self._leases.forget(leases[name]):
                stored = leases[name].stored
                logger.warning(
                    "The lease of task %r[%r] lapsed while it was held here, so it may run twice",
                    *(stored.name, stored.task_id),
                )
                if not leases[name].started_at:
                    leases[name].end("unstarted")

    def _sweep(self, info: WorkerInfo, lasts_s: float, *, is_regular: bool) -> None:
        learn_task_facts(self._broker, self._consumer)
        is_changed, stock = info != self.info, self._leases.take_stock()
        # Another worker may sweep a late queue each time, and this one must see it recover.
        watched = set() if self._is_behind else self._late.intersection(info.queues)
        swept = self._calls.sweep(
            info,
            lasts_s,
            held=len(stock.ids),
            replaces=self.info,
            insisted=watched,
            queue_list=self._subscription.queue_list(list(info.queues)),
            is_regular=is_regular,
        )
        now, self._is_behind = time.monotonic(), swept.again_in_s == 0
        self._sweep_by = now + (math.inf if swept.again_in_s is None else swept.again_in_s)
        # On a Cluster, one that is not regular has been only where it was asked for.
        if is_regular or not self._broker.is_sharded:
            self._swept_at = now
        self.pace_s = pace_in_fleet_of(swept.worker_count)
        self._leases.give_back_unknown(swept.lease_ids, stock)
        if is_changed:
            self._alarm.ring()
        self.info = info
        self._after_sweep(swept.reporting)
        # A queue that could not be swept though it was insisted on has nothing in it.
        idle = dict.fromkeys(() if self._is_behind else watched, (0.0, ""))
        for queue, (age_s, tenant) in (idle | swept.oldest).items():
            self._log_lateness(queue, age_s, tenant, swept.own_alert_ages.get(queue))

    def _log_lateness(self, queue: str, age_s: float, tenant: str, own_age: float | None) -> None:
        alert_age = own_age or self._broker.policy()._queue(queue)._late_after_s
        if age_s >= alert_age and queue not in self._late:
            self._late.add(queue)
            logger.warning(
                "Queue %r is late: a task of tenant %r has waited %.1fs (%salert_age is %gs)",
                *(queue, tenant, age_s, "its own " if own_age else "", alert_age),
            )
        # The margin keeps an age that hovers at the limit from being logged again and again.
        elif age_s < alert_age * 0.8 and queue in self._late:
            self._late.discard(queue)
            logger.warning("Queue %r has recovered: its oldest task has waited %.1fs", queue, age_s)
