"""How a worker finds the tasks that were not published to a fair queue."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from redis import RedisError

from fairqueue._broker.broker import Broker
from fairqueue._broker.upgrade.mover import Mover
from fairqueue._celery.worker import databases
from fairqueue._celery.worker.adoption import Adoption
from fairqueue._celery.worker.heartbeat import chores_pace


class Intake(Protocol):
    """`step` belongs to the intake's thread, and the rest to the consumer's."""

    def attach(self, on_change: Callable[[], None]) -> Any:
        """Keeps Celery's new task consumer off the fair queues. Gives what a `Subscription` opens.

        It calls `on_change` when the worker's queues have changed.
        """

    def step(self, consumed: list[str], pace_s: float) -> float:
        """Takes some tasks in. Returns how long to rest, which is at most `pace_s`."""

    def close(self) -> None:
        """Called once the intake's thread has stopped."""


def rest_after(idle_s: float, pace_s: float) -> float:
    """The time between looks, which grows with the time since one found anything."""
    return min(pace_s, max(0.02, idle_s / 20))


class OldLayout:
    """Moves in the work of layout 1, and looks for it more often while there is some."""

    def __init__(self, broker: Broker) -> None:
        self._mover, self._has_begun = Mover(broker), False
        self._looked_at = self._found_at = -math.inf

    def begin(self, consumer: Any) -> None:
        """Before the worker's first fetch."""
        if not self._has_begun:
            self._has_begun = True
            with contextlib.suppress(RedisError, OSError):  # The intake's thread tries again.
                self._mover.begin([queue.name for queue in consumer.task_consumer.queues])

    def step(self, consumed: list[str], pace_s: float) -> bool:
        now = time.monotonic()
        if now - self._looked_at < min(chores_pace(pace_s), (now - self._found_at) / 20):
            return False
        self._looked_at = now
        if has_moved := self._mover.step(consumed):
            self._found_at = now
        return has_moved


class ListIntake:
    """Where the broker is the store: it looks in stock Celery's lists there."""

    def __init__(self, consumer: Any, broker: Broker, adoption: Adoption) -> None:
        self._consumer, self._broker, self._adoption = consumer, broker, adoption
        self._old_layout = OldLayout(broker)
        self._found_at = self._restored_at = -math.inf

    def attach(self, on_change: Callable[[], None]) -> Any:
        self._old_layout.begin(self._consumer)
        channel = self._consumer.task_consumer.channel
        channel.on_consume = on_change
        return channel

    def step(self, consumed: list[str], pace_s: float) -> float:
        policy, now = self._broker.policy(), time.monotonic()
        has_moved = self._old_layout.step(consumed, pace_s)
        if self._adoption.take_in([name for name in consumed if policy._queue(name).enabled]):
            databases.close_connections()  # A `tenant_from` may have opened one.
            has_moved = True
        if has_moved:
            self._found_at = now
            return 0.002
        if now - self._restored_at > 30:
            self._restored_at = now
            self._adoption.restore_abandoned()
        return rest_after(now - self._found_at, pace_s)

    def close(self) -> None:
        """It holds nothing."""
