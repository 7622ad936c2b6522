"""Tells the broker how many slots this worker has, for its queues that keep some free."""

from __future__ import annotations

import math
import time

from fairqueue._broker.leasing import Keeping
from fairqueue._broker.worker_calls import WorkerCalls
from fairqueue._celery.worker.held import HeldLeases
from fairqueue._celery.worker.pool import PoolWatch, is_shutting_down
from fairqueue._celery.worker.subscription import Subscription

# A dead worker's slots stop counting after this many beats.
_BEATS_LISTED = 3


class KeptSlots:
    """Any thread may call `current`. The rest is the heartbeat's, until its thread ends."""

    def __init__(
        self, calls: WorkerCalls, subscription: Subscription, leases: HeldLeases, pool: PoolWatch
    ) -> None:
        self._calls, self._subscription = calls, subscription
        self._leases, self._pool = leases, pool
        self._told: Keeping | None = None
        self._told_at = -math.inf

    def current(self) -> Keeping | None:
        """The broker counts the leases itself, so these are the slots that leases may fill."""
        keeping = self._calls.broker.policy()._keeping_queues
        queues = (
            [name for name in self._subscription.queues() if name in keeping] if keeping else []
        )
        if not queues or is_shutting_down():
            return None
        slots = self._subscription.slots() - self._pool.unleased_count + self._leases.parked_count
        return Keeping(max(0, slots), queues)

    def tell(self, every_s: float) -> None:
        keeping, now = self.current(), time.monotonic()
        if keeping == self._told and now - self._told_at < every_s:
            return
        left = set(self._told.queues if self._told else ()) - set(keeping.queues if keeping else ())
        lasts_s = _BEATS_LISTED * every_s
        self._calls.keep_slots(Keeping(0, sorted(left)), lasts_s)
        if keeping:
            self._calls.keep_slots(keeping, lasts_s)
        self._told, self._told_at = keeping, now

    def leave(self) -> None:
        if self._told:
            self._calls.keep_slots(self._told._replace(slots=0), 0)
