"""Which queues a worker consumes at this moment, in what order, and with how many slots."""

from __future__ import annotations

from typing import Any

from kombu.utils import scheduling

from fairqueue._broker.leasing import MOST_NAMED_QUEUES, QueueList
from fairqueue._hooks.worker import pool_size


class QueueOrder:
    """Orders the queues of each fetch by kombu's `queue_order_strategy`. Only the puller uses it.

    kombu asks its strategy before every message. For kombu's own three the broker can do the same
    within one fetch. Any other must be asked here, so each fetch then takes one task.
    """

    def __init__(self, strategy: Any) -> None:
        kind = scheduling.cycle_by_name(strategy)
        # Whether a fetch empties each queue before the next, or takes from each in rotation.
        self.is_strict = kind is not scheduling.round_robin_cycle
        self.is_custom = self.is_strict and kind not in (
            scheduling.priority_cycle,
            scheduling.sorted_cycle,
        )
        self.is_sorted = kind is scheduling.sorted_cycle
        self._cycle = kind()
        self._queues: list[str] = []

    def arrange(self, queues: list[str]) -> list[str]:
        if queues != self._queues:
            self._queues = queues
            self._cycle.update(queues)
        return list(dict.fromkeys(self._cycle.consume(len(queues))))

    def note_served(self, queue: str) -> None:
        self._cycle.rotate(queue)


class Subscription:
    """The consumer's thread opens and closes it. Any thread may read it."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        # None while the consumer is stopped or has lost its connection.
        self._channel: Any = None
        self.order = QueueOrder("round_robin")
        # The last answer of `queue_list`, and the queues that it is for.
        self._listed: tuple[list[str], QueueList | None] = [], None

    def open(self, channel: Any) -> None:
        self.order = QueueOrder(channel.queue_order_strategy)
        self._listed = [], None
        self._channel = channel

    def close(self) -> None:
        self._channel = None

    def queues(self) -> list[str]:
        channel = self._channel
        return channel.consumed_queues() if channel else []

    def queue_list(self, queues: list[str]) -> QueueList | None:
        """What stands for these queues in calls to the broker, if they are too many to name."""
        if len(queues) <= MOST_NAMED_QUEUES or self.order.is_custom:
            return None
        listed = self._listed
        if listed[0] != queues:
            names = sorted(queues) if self.order.is_sorted else queues
            listed = self._listed = queues, QueueList.of(names, strict=self.order.is_strict)
        return listed[1]

    def reads_stock_lists(self) -> bool:
        channel = self._channel
        return bool(channel and channel.active_queues)

    def slots(self) -> int:
        # The autoscaler grows only when the worker holds more tasks than it has processes.
        autoscaler = getattr(self._consumer.controller, "autoscaler", None)
        return int(autoscaler.max_concurrency if autoscaler else pool_size(self._consumer.pool))
