"""What fairqueue runs in one worker, and how the parts are joined."""

from __future__ import annotations

import contextlib
import logging
import secrets
import threading
from typing import Any

from redis import RedisError

from fairqueue._broker import leasing
from fairqueue._broker.across.worker import Listeners, ShardedCalls
from fairqueue._broker.broker import Broker
from fairqueue._broker.worker_calls import WorkerCalls
from fairqueue._celery.options import TaskCatalogue
from fairqueue._celery.worker import databases
from fairqueue._celery.worker.alarm import Alarm, HubAlarm, ThreadAlarm
from fairqueue._celery.worker.delivery import Delivery
from fairqueue._celery.worker.heartbeat import Heartbeat, learn_task_facts
from fairqueue._celery.worker.held import HeldLeases
from fairqueue._celery.worker.intake import Intake
from fairqueue._celery.worker.kept import KeptSlots
from fairqueue._celery.worker.loops import Loop, Reports, Waiter
from fairqueue._celery.worker.oversight import Oversight
from fairqueue._celery.worker.pool import PoolWatch, is_shutting_down_cold
from fairqueue._celery.worker.puller import Puller
from fairqueue._celery.worker.reporting import Reporter
from fairqueue._celery.worker.shard_waiter import ShardWaiter
from fairqueue._celery.worker.subscription import Subscription
from fairqueue._errors import LayoutError
from fairqueue._limits.outcomes import warn_of_unknown_errors

logger = logging.getLogger("fairqueue")

_PROBE_EVERY_S = 0.1


class WorkerParts:
    """fairqueue's parts in one worker. They outlast the consumer's restarts.

    These threads run in the worker's main process:

    - The consumer's, which is Celery's own. It calls the public methods here, and runs the
      `Puller`. With gevent or eventlet, the puller has a greenlet beside it.
    - "heartbeat" renews leases and sweeps, so that a blocked consumer loses none.
    - "wait" blocks in Redis until there is work for a free slot.
    - "reports" tells the result backend of tasks that ended in the broker.
    - "intake" takes tasks in from producers without fairqueue, and from layout 1.
    - "oversight" adjusts adaptive limits, and times a fan-out's items.
    - On a Cluster, "mail" carries letters between shards, "shards" looks for those that are down,
      each shard has a "wait", and "tend" sees to the wake-ups that those would miss.
    """

    def __init__(self, consumer: Any, broker: Broker, catalogue: TaskCatalogue, intake: Intake):
        self._consumer, self._broker, self._intake = consumer, broker, intake
        alarm: Alarm = HubAlarm(consumer.hub) if consumer.hub else ThreadAlarm()
        subscription, oversight = Subscription(consumer), Oversight(broker, consumer.pool)
        self._reporter = Reporter(consumer.app, broker, databases.close_connections)
        self._reports = Reports(subscription, self._reporter, lambda: self._puller.is_catching_up)
        self._loops: dict[str, Loop] = {}
        calls = self._calls = self._make_calls(alarm)
        leases = HeldLeases(calls, alarm, self._reports.note)
        self._alarm, self._subscription, self._leases = alarm, subscription, leases
        self._pool = PoolWatch(consumer, leases, oversight, alarm)
        kept = self._kept = KeptSlots(calls, subscription, leases, self._pool)
        self._puller = Puller(
            consumer,
            subscription=subscription,
            leases=leases,
            pool=self._pool,
            kept=kept,
            delivery=Delivery(consumer, catalogue),
            alarm=alarm,
        )
        self._heartbeat = Heartbeat(
            consumer,
            calls,
            subscription=subscription,
            leases=leases,
            kept=kept,
            alarm=alarm,
            after_sweep=self._after_sweep,
        )
        self._waiter = (
            ShardWaiter(calls, alarm)
            if isinstance(calls, ShardedCalls)
            else Waiter(broker, self._puller.wants_work, alarm)
        )
        self._loops |= {
            "reports": Loop("reports", self._reports.step, self._reports.wake),
            "intake": Loop("intake", self._take_in),
            "oversight": Loop("oversight", oversight.step, oversight.wake),
            "heartbeat": Loop("heartbeat", self._heartbeat.step),
        }
        self._has_started = False

    def resume(self) -> None:
        """Called each time that the consumer has connected."""
        learn_task_facts(self._broker, self._consumer)
        self._subscription.open(self._intake.attach(self._on_consume))
        self._pool.guard_reconnects()
        if not self._has_started:
            self._has_started = True
            warn_of_unknown_errors(self._broker.policy())
            self._warn_of_eviction()
            self._warn_of_expiring_queues()
            for loop in self._loops.values():
                loop.start()

    def start_pulling(self) -> None:
        self._alarm.start(self._puller.pull)

    def pause(self) -> None:
        """Pulls no more, and gives back whatever has not reached the pool."""
        self._subscription.close()
        self._puller.wants_work.clear()
        self._leases.give_back_unstarted()

    def close(self) -> None:
        """Called once the pool has stopped."""
        self.pause()
        self._reports.is_closing = True
        # The pool's processes are gone by now, but its threads may still be running their tasks.
        for lease in self._leases.snapshot():
            if self._pool.has_children or (lease.is_cancelled and self._consumer.pool.is_green):
                lease.end_unfinished(was_told_to_stop=is_shutting_down_cold())
        with contextlib.suppress(RedisError, OSError, LayoutError):
            self._leases.send_endings()
            self._calls.send_figures(self._leases.figures)
        for name, loop in self._loops.items():
            # The heartbeat keeps the leases of those threads until the process exits.
            if name != "heartbeat" or not self._leases:
                loop.stop(wait_s=5)
        self._intake.close()
        self._waiter.stop()
        if self._heartbeat.info:
            with contextlib.suppress(RedisError, OSError):
                self._calls.sign_off(self._heartbeat.info)
                self._kept.leave()

    def _make_calls(self, alarm: Alarm) -> WorkerCalls:
        worker_id, has_letters = secrets.token_hex(6), threading.Event()
        if not self._broker.is_sharded:
            return WorkerCalls(self._broker, worker_id)
        calls = ShardedCalls(
            self._broker, worker_id, Listeners(self._reports.note, alarm.ring, has_letters.set)
        )

        def probe() -> float:
            calls.probe()
            return _PROBE_EVERY_S

        self._loops["mail"] = Loop("mail", calls.shards.carry_letters, has_letters)
        self._loops["shards"] = Loop("shards", probe)
        return calls

    def _warn_of_eviction(self) -> None:
        with contextlib.suppress(RedisError):  # An ACL may forbid INFO.
            for policy in sorted(leasing.eviction_policies(self._broker)):
                logger.warning(
                    "Redis has maxmemory-policy %s, so when it is full it may evict %s. "
                    "Set maxmemory-policy to noeviction",
                    *(policy, "accepted tasks" if policy.startswith("allkeys") else "quotas"),
                )

    def _warn_of_expiring_queues(self) -> None:
        for queue in self._consumer.task_consumer.queues:
            expires = queue.expires or (queue.queue_arguments or {}).get("x-expires")
            is_broadcast = queue.exchange and queue.exchange.type == "fanout"
            if expires and not is_broadcast and self._broker.policy()._queue(queue.name).enabled:
                logger.warning(
                    "Queue %r has `expires`, which a fair queue ignores: its tasks are kept. "
                    "To drop those that wait too long, give it a `max_wait` in the policy",
                    queue.name,
                )

    def _take_in(self) -> float:
        return self._intake.step(self._subscription.queues(), self._heartbeat.pace_s)

    def _on_consume(self) -> None:
        self._alarm.ring()
        for name in ("heartbeat", "intake"):
            self._loops[name].wake.set()

    def _after_sweep(self, queues_with_reports: list[str]) -> None:
        """Runs on the heartbeat's thread."""
        dispatcher = self._consumer.event_dispatcher
        sends_events = (
            dispatcher and dispatcher.enabled and "task" in (dispatcher.groups or ["task"])
        )
        self._reporter.event_hostname = self._consumer.hostname if sends_events else None
        if queues_with_reports:
            self._reports.note(queues_with_reports)
        queues = self._subscription.queues()
        self._waiter.follow(self._subscription.queue_list(queues) or queues)
