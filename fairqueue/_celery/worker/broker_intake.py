"""With a store: takes in the tasks that producers without fairqueue send to Celery's broker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fairqueue._broker.broker import Broker
from fairqueue._celery.worker.intake import OldLayout
from fairqueue._celery.worker.split_consumer import SplitConsumer


class BrokerIntake:
    def __init__(self, consumer: Any, broker: Broker) -> None:
        self._consumer, self._broker = consumer, broker
        self._old_layout = None if broker.is_sharded else OldLayout(broker)
        self._split: SplitConsumer | None = None

    def attach(self, on_change: Callable[[], None]) -> SplitConsumer:
        if self._old_layout:
            self._old_layout.begin(self._consumer)
        self._split = SplitConsumer(self._consumer, self._broker.policy, on_change)
        return self._split

    def step(self, consumed: list[str], pace_s: float) -> float:
        if self._split:
            self._split.follow_policy()
        return 0.002 if self._old_layout and self._old_layout.step(consumed, pace_s) else pace_s

    def close(self) -> None:
        pass
