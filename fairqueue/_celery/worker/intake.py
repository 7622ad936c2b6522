"""The thread that looks for tasks which were not published to a fair queue."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from fairqueue._broker.broker import Broker
from fairqueue._broker.upgrade.mover import Mover
from fairqueue._celery.worker import databases
from fairqueue._celery.worker.adoption import Adoption
from fairqueue._celery.worker.heartbeat import chores_pace
from fairqueue._celery.worker.subscription import Subscription


class Intake:
    """Looks for tasks in stock lists and in layout 1, and more often while it finds some.

    All of it belongs to the intake thread. `pace_s` gives the longest time between looks.
    """

    def __init__(
        self,
        broker: Broker,
        subscription: Subscription,
        adoption: Adoption,
        pace_s: Callable[[], float],
    ) -> None:
        self._broker, self._subscription, self._adoption = broker, subscription, adoption
        self._mover, self._pace_s = Mover(broker), pace_s
        self._found_at = self._restored_at = -math.inf
        # When it last looked in layout 1.
        self._looked_at = -math.inf

    def step(self) -> float:
        policy, now = self._broker.policy(), time.monotonic()
        consumed = self._subscription.queues()
        has_moved, rest_s = False, min(chores_pace(self._pace_s()), (now - self._found_at) / 20)
        if now - self._looked_at >= rest_s:
            self._looked_at, has_moved = now, self._mover.step(consumed)
        if self._adoption.take_in([name for name in consumed if policy._queue(name).enabled]):
            databases.close_connections()  # A `tenant_from` may have opened one.
            has_moved = True
        if has_moved:
            self._found_at = now
            return 0.002
        if now - self._restored_at > 30:
            self._restored_at = now
            self._adoption.restore_abandoned()
        return min(self._pace_s(), max(0.02, (now - self._found_at) / 20))
