"""Fetches a task for each free slot, and hands it to Celery."""

from __future__ import annotations

import logging
import math
import threading
import time
from typing import Any

from redis import RedisError

from fairqueue._broker.leasing import CALL_LEASES, Fetched
from fairqueue._celery.worker.alarm import Alarm
from fairqueue._celery.worker.delivery import Delivery
from fairqueue._celery.worker.held import HeldLeases
from fairqueue._celery.worker.kept import KeptSlots
from fairqueue._celery.worker.pool import PoolWatch, is_shutting_down
from fairqueue._celery.worker.subscription import Subscription
from fairqueue._errors import LayoutError

logger = logging.getLogger("fairqueue")
_RETRY_S = 0.25
# Celery cancels its tasks just before it says that it is stopping. A fetch in between would take
# the same tasks back.
_REST_AFTER_CANCEL_S = 1.0
# The longest that a free slot waits for others, so that one fetch can fill them all.
_MOST_WAIT_S = 0.008
# The most tasks that Celery may hold back for its rate limits when its prefetch has no limit.
_MOST_PARKED = 1000


class Puller:
    """Never fetches more tasks than the worker can start at once.

    `pull` runs on the consumer's thread, whenever the alarm rings. Other threads use only the two
    public fields.
    """

    def __init__(
        self,
        consumer: Any,
        *,
        subscription: Subscription,
        leases: HeldLeases,
        pool: PoolWatch,
        kept: KeptSlots,
        delivery: Delivery,
        alarm: Alarm,
    ) -> None:
        # Set while a slot is free and the broker had nothing for it. The waiter's thread waits for
        # this, and clears it when it rings the alarm.
        self.wants_work = threading.Event()
        # The broker has more due work than one fetch can move. The reports' thread reads this.
        self.is_catching_up = False
        self._consumer, self._subscription, self._leases = consumer, subscription, leases
        self._pool, self._kept, self._delivery, self._alarm = pool, kept, delivery, alarm
        self._is_failing = False
        # When the last fetch returned, if it filled every free slot.
        self._filled_at = -math.inf

    def pull(self) -> None:
        if self._waits_for_others():
            return
        order, queues = self._subscription.order, self._subscription.queues()
        # A failed fetch may have granted leases, so the next one only gives those back.
        free = self._free_slots() if queues and not self._is_failing else 0
        asked = min(free, 1 if order.is_custom else CALL_LEASES)
        try:
            listed = self._subscription.queue_list(queues)
            source = listed or (order.arrange(queues) if asked else queues)
            fetched, leases = self._leases.fetch(
                asked, source, strict=order.is_strict, keeping=self._kept.current()
            )
        except Exception as error:
            self._note_failure(error)
            return
        if queues:
            self._plan_next(fetched, asked, free)
        is_starved = len(leases) < asked
        self._filled_at = -math.inf if is_starved else time.monotonic()
        if not is_starved:
            self.wants_work.clear()
        for lease in leases:
            if not listed:
                order.note_served(lease.stored.queue)
            self._delivery.deliver(lease)
            if lease.may_be_held_back and not (lease.started_at or lease.ending):
                self._leases.park(lease)
        if leases and self._pool.has_children:
            self._alarm.let_pool_go_first()
        if is_starved:
            self.wants_work.set()
        if self._is_failing or self._leases.has_endings:
            self._is_failing = False
            self._alarm.ring()

    def _waits_for_others(self) -> bool:
        """Puts the fetch off while brief tasks are about to end, so that one serves them all."""
        left_s = self._filled_at + _MOST_WAIT_S - time.monotonic()
        if left_s <= 0 or not self._leases.has_brief_task(since=self._filled_at):
            return False
        self._alarm.ring_in(left_s)
        return True

    def _free_slots(self) -> int:
        if is_shutting_down():
            return 0
        if (rest_s := self._leases.interrupted_at + _REST_AFTER_CANCEL_S - time.monotonic()) > 0:
            self._alarm.ring_in(rest_s)
            return 0
        slots = room = self._subscription.slots()
        if unleased := self._pool.unleased_count:
            # Half is kept for fair queues, or a backlog in a stock list would hold every slot.
            kept = (slots + 1) // 2 if self._subscription.reads_stock_lists() else 0
            room = max(slots - unleased, kept)
        if parked := self._leases.parked_count:
            room = min(room, (slots * self._consumer.prefetch_multiplier or _MOST_PARKED) - parked)
        return max(0, room - self._leases.busy_count)

    def _plan_next(self, fetched: Fetched, asked: int, free: int) -> None:
        self.is_catching_up = fetched.again_in_s == 0
        if self.is_catching_up or len(fetched.tasks) == asked < free:
            self._alarm.ring()
        elif len(fetched.tasks) < asked and fetched.again_in_s:
            self._alarm.ring_in(fetched.again_in_s)

    def _note_failure(self, error: Exception) -> None:
        if not self._is_failing:
            is_odd = not isinstance(error, RedisError | OSError | LayoutError)
            logger.warning("Cannot fetch tasks, and will keep trying: %s", error, exc_info=is_odd)
        self._alarm.ring_in(_RETRY_S if self._is_failing else 0.01)
        self._is_failing, self.is_catching_up = True, False
