"""Tells the broker how many slots this worker has, for its queues that keep some free."""

from __future__ import annotations

import math
import time

from fairqueue._broker import leasing
from fairqueue._broker.broker import Broker
from fairqueue._broker.leasing import Keeping
from fairqueue._celery.worker.held import HeldLeases
from fairqueue._celery.worker.pool import PoolWatch, is_shutting_down
from fairqueue._celery.worker.subscription import Subscription

# A dead worker's slots stop counting after this many beats.
_BEATS_LISTED = 3


class KeptSlots:
    """Any thread may call `current`. The rest is the heartbeat's, until its thread ends."""

    def __init__(
        self, broker: Broker, subscription: Subscription, leases: HeldLeases, pool: PoolWatch
    ) -> None:
        self._broker, self._subscription = broker, subscription
        self._leases, self._pool = leases, pool
        self._told: Keeping | None = None
        self._told_at = -math.inf

    def current(self) -> Keeping | None:
        """The broker counts the leases itself, so these are the slots that leases may fill."""
        keeping = self._broker.policy()._keeping_queues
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
        worker_id, lasts_s = self._leases.worker_id, _BEATS_LISTED * every_s
        leasing.keep_slots(self._broker, worker_id, Keeping(0, sorted(left)), lasts_s)
        if keeping:
            leasing.keep_slots(self._broker, worker_id, keeping, lasts_s)
        self._told, self._told_at = keeping, now

    def leave(self) -> None:
        if self._told:
            leasing.keep_slots(
                self._broker, self._leases.worker_id, self._told._replace(slots=0), 0
            )
