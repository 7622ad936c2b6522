"""Renews the worker's leases and makes its rounds, on a thread that no task can hold up."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from celery.utils.time import rate

from fairqueue._broker import leasing
from fairqueue._broker.broker import Broker
from fairqueue._broker.leasing import WorkerInfo
from fairqueue._broker.rules import TaskFacts
from fairqueue._celery.worker.puller import Puller

logger = logging.getLogger("fairqueue")
_BUSY_S, _IDLE_S, _POLICY_S = 1.0, 7.5, 0.25


def learn_task_facts(broker: Broker, consumer: Any) -> None:
    tasks, late = consumer.app.tasks, bool(consumer.app.conf.task_acks_late)
    rates: dict[str, float] = {}
    if broker.policy().fleet_rate_limits and not consumer.disable_rate_limits:
        rates = {name: rate(task.rate_limit) for name, task in tasks.items() if task.rate_limit}
        for name in rates:
            consumer.task_buckets[name] = None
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
    def __init__(
        self, consumer: Any, broker: Broker, puller: Puller, on_round: Callable[[list[str]], None]
    ) -> None:
        self._consumer, self._broker, self._puller = consumer, broker, puller
        self._on_round = on_round
        self.info: WorkerInfo | None = None
        self._renewed_at = self._swept_at = self._sweep_by = -math.inf
        self._late: set[str] = set()

    def step(self) -> float:
        puller, now = self._puller, time.monotonic()
        quarter_s = self._broker.policy().lease / 4
        busy_s = min(_BUSY_S, quarter_s)
        if now - self._renewed_at >= busy_s:
            puller.flush(older_than_s=busy_s / 2)
            self._renew()
            self._renewed_at = now
        every_s = busy_s if puller.leases or self._late else min(_IDLE_S, quarter_s)
        info = WorkerInfo(
            puller.worker_id,
            self._consumer.hostname,
            puller.slots(),
            puller.queues(),
            self._broker.policy()._fingerprint,
        )
        if info != self.info or now >= min(self._swept_at + every_s, self._sweep_by):
            self._sweep(info, lasts_s=max(3.0, 2 * min(_IDLE_S, quarter_s)))
        wake_at = min(self._renewed_at + busy_s, self._swept_at + every_s, self._sweep_by)
        return max(0.001, min(_POLICY_S, wake_at - time.monotonic()))

    def _renew(self) -> None:
        leases = dict(self._puller.leases)
        running = [(name, lease.running_us()) for name, lease in leases.items()]
        for name in leasing.renew(self._broker, running):
            if not leases[name].ending and self._puller.leases.pop(name, None) is not None:
                stored = leases[name].stored
                logger.warning(
                    "The lease of task %r[%r] lapsed while it was held here, so it may run twice",
                    *(stored.name, stored.task_id),
                )
                if not leases[name].started_at:
                    leases[name].end("unstarted")

    def _sweep(self, info: WorkerInfo, lasts_s: float) -> None:
        learn_task_facts(self._broker, self._consumer)
        swept = leasing.sweep(self._broker, info, lasts_s, self.info)
        self._swept_at = time.monotonic()
        self._sweep_by = self._swept_at + (
            math.inf if swept.again_in_s is None else swept.again_in_s
        )
        if info != self.info:
            for queue in info.queues:
                leasing.recheck_held(self._broker, queue)
            self._puller.alarm.ring()
        self.info = info
        self._on_round(swept.reporting)
        for queue, (age_s, tenant) in swept.oldest.items():
            self._log_lateness(queue, age_s, tenant)

    def _log_lateness(self, queue: str, age_s: float, tenant: str) -> None:
        alert_age = self._broker.policy()._queue(queue)._late_after_s
        if age_s >= alert_age and queue not in self._late:
            self._late.add(queue)
            logger.warning(
                "Queue %r is late: a task of tenant %r has waited %.1fs (alert_age is %gs)",
                *(queue, tenant, age_s, alert_age),
            )
        # Well below, so that an age which hovers at the limit is not logged again and again.
        elif age_s < alert_age * 0.8 and queue in self._late:
            self._late.discard(queue)
            logger.warning("Queue %r has recovered: its oldest task has waited %.1fs", queue, age_s)
