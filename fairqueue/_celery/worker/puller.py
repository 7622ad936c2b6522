"""Pulls a task for each free slot, in the same call that ends the finished ones."""

from __future__ import annotations

import contextlib
import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from celery.worker import state as worker_state
from redis import RedisError

from fairqueue._broker import leasing
from fairqueue._broker.broker import Broker
from fairqueue._broker.leasing import CALL_LEASES, Ending, Fetched
from fairqueue._celery.options import TaskCatalogue
from fairqueue._celery.worker.alarm import HubAlarm, ThreadAlarm
from fairqueue._celery.worker.delivery import Delivery
from fairqueue._celery.worker.lease import Lease
from fairqueue._celery.worker.pool import PoolWatch
from fairqueue._errors import LayoutError
from fairqueue._hooks.worker import pool_size

logger = logging.getLogger("fairqueue")
_RETRY_S = 0.25
# What Celery may hold for its rate limits when its prefetch has no limit.
_MOST_PARKED = 1000


class Puller:
    def __init__(self, consumer: Any, broker: Broker, catalogue: TaskCatalogue) -> None:
        self.worker_id = secrets.token_hex(6)
        # Every lease that the broker may still count as this worker's.
        self.leases: dict[str, Lease] = {}
        # Set while a slot is free and the broker had nothing for it.
        self.is_hungry = threading.Event()
        self.is_catching_up = False
        self.on_reports: Callable[[], None] = lambda: None
        self.on_watched_start: Callable[[Lease], None] = lambda lease: None
        self.alarm = HubAlarm(consumer.hub, self._pull) if consumer.hub else ThreadAlarm(self._pull)
        self.pool = PoolWatch(consumer.pool, self._find, self._on_start, self.alarm.ring)
        self._consumer, self._broker = consumer, broker
        self._delivery = Delivery(consumer, catalogue)
        self._channel: Any = None
        self._endings: deque[Ending] = deque()
        self._busy: set[Lease] = set()
        self._parked: set[Lease] = set()
        self._next_number = 0
        self._served_last = ""
        self._is_failing = False

    def queues(self) -> list[str]:
        channel = self._channel
        return channel.consumed_queues() if channel else []

    def slots(self) -> int:
        # The autoscaler grows only when the worker holds more tasks than it has processes.
        autoscaler = getattr(self._consumer.controller, "autoscaler", None)
        return int(autoscaler.max_concurrency if autoscaler else pool_size(self._consumer.pool))

    def resume(self, channel: Any) -> None:
        self._channel = channel
        self.pool.guard_flush()

    def pause(self) -> None:
        """Pulls no more, and gives back whatever has not reached the pool."""
        self._channel = None
        self.is_hungry.clear()
        for lease in list(self.leases.values()):
            if not lease.started_at:
                lease.end("unstarted")

    def flush(self, older_than_s: float = 0) -> None:
        """Ends finished leases from any thread, for when the worker's loop is not running."""
        while self._endings:
            oldest = self.leases.get(next(iter(self._endings.copy()), Ending("", "lost")).lease_id)
            if oldest and time.monotonic() - oldest.ended_at < older_than_s:
                return
            self._fetch(0, [])

    def _park(self, lease: Lease) -> None:
        self._busy.discard(lease)
        self._parked.add(lease)
        self._set_repeatable(lease, True)
        self.alarm.ring()

    def _set_repeatable(self, lease: Lease, repeatable: bool) -> None:
        with contextlib.suppress(RedisError, OSError):
            if leasing.set_repeatable(self._broker, lease.id, repeatable):
                return
        lease.end("unstarted")

    def _find(self, lease_id: str) -> Lease | None:
        """The lease of a task that is about to start, unless it has gone back to the broker."""
        lease = self.leases.get(lease_id)
        if lease and lease in self._parked:
            self._set_repeatable(lease, lease.acks_late)
        return None if lease is None or lease.ending else lease

    def _on_start(self, lease: Lease) -> None:
        self._parked.discard(lease)
        self._busy.add(lease)
        if lease.stored.resources or "item" in lease.metadata:
            self.on_watched_start(lease)

    def _on_end(self, lease: Lease) -> None:
        assert lease.ending
        self._endings.append(lease.ending)
        self._busy.discard(lease)
        self._parked.discard(lease)
        self.alarm.ring()

    def _free_slots(self) -> int:
        is_stopping = (
            worker_state.should_stop is not None or worker_state.should_terminate is not None
        )
        if is_stopping or not self._channel:
            return 0
        slots = room = self.slots()
        if self.pool.others:
            # A backlog in a stock list would otherwise keep every slot for ever.
            kept = (slots + 1) // 2 if self._channel.active_queues else 0
            room = max(slots - len(self.pool.others), kept)
        if self._parked:
            room = min(
                room,
                (slots * self._consumer.prefetch_multiplier or _MOST_PARKED) - len(self._parked),
            )
        return max(0, room - len(self._busy))

    def _fetch(self, free: int, queues: list[str]) -> list[Lease]:
        endings: list[Ending] = []
        try:
            while len(endings) < CALL_LEASES and self._endings:
                endings.append(self._endings.popleft())
        except IndexError:
            pass  # Another thread took the last one.
        number = self._next_number
        ids = [leasing.lease_id(self.worker_id, number + offset) for offset in range(free)]
        if free:
            self._next_number += free
        is_strict = bool(queues) and self._channel.queue_order_strategy == "priority"
        if self._served_last in queues and not is_strict:
            turn = queues.index(self._served_last) + 1
            queues = queues[turn:] + queues[:turn]
        try:
            fetched = leasing.fetch(
                self._broker, self.worker_id, number, free, queues, endings, strict=is_strict
            )
        except BaseException:
            # Only the reply may have been lost, and then those leases exist.
            self._endings.extend(endings + [Ending(lease_id, "unstarted") for lease_id in ids])
            raise
        for ending in endings:
            self.leases.pop(ending.lease_id, None)
        if fetched.tasks:
            self._served_last = fetched.tasks[-1].queue
        if fetched.has_reports:
            self.on_reports()
        if queues:
            self._plan(fetched, free)
        return [
            Lease(name, stored, self._on_end)
            for name, stored in zip(ids, fetched.tasks, strict=False)
        ]

    def _plan(self, fetched: Fetched, asked: int) -> None:
        self.is_catching_up = fetched.again_in_s == 0
        if self.is_catching_up or len(fetched.tasks) == CALL_LEASES:
            self.alarm.ring()
        elif len(fetched.tasks) < asked and fetched.again_in_s:
            self.alarm.ring_in(fetched.again_in_s)

    def _pull(self) -> None:
        queues = self.queues()
        # After a failure, first learn which leases exist.
        free = min(self._free_slots(), CALL_LEASES) if queues and not self._is_failing else 0
        try:
            leases = self._fetch(free, queues)
        except Exception as error:
            if not self._is_failing:
                is_odd = not isinstance(error, RedisError | OSError | LayoutError)
                logger.warning(
                    "Cannot fetch tasks, and will keep trying: %s", error, exc_info=is_odd
                )
            self.alarm.ring_in(_RETRY_S if self._is_failing else 0.01)
            self._is_failing, self.is_catching_up = True, False
            return
        is_starved = len(leases) < free
        if not is_starved:
            self.is_hungry.clear()
        for lease in leases:
            self.leases[lease.id] = lease
            self._busy.add(lease)
        for lease in leases:
            self._delivery.deliver(lease)
            if lease.is_parked and not (lease.started_at or lease.ending):
                self._park(lease)
        if is_starved:
            self.is_hungry.set()
        if self._is_failing or self._endings:
            self._is_failing = False
            self.alarm.ring()
