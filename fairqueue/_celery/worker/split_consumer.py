"""With a store, keeps Celery's task consumer off the fair queues, though it still lists them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from fairqueue._hooks.worker import wrap_consuming
from fairqueue._policy.model import Policy
from fairqueue._transport import routes


class SplitConsumer:
    """Lasts for one connection. The consumer's thread changes it, and any thread may read it.

    To a `Subscription` it is what the fair channel is without a store.
    """

    def __init__(
        self, consumer: Any, policy: Callable[[], Policy], on_change: Callable[[], None]
    ) -> None:
        options = consumer.app.conf.broker_transport_options
        self.queue_order_strategy = options.get("queue_order_strategy", "round_robin")
        # The queues that are left to the intake, and the names of those that Celery consumes.
        self.fair_queues: list[Any] = []
        self.active_queues: list[str] = []
        self._names: list[str] = []
        self._consumer, self._tasks = consumer, consumer.task_consumer
        self._policy, self._on_change = policy, on_change
        # The policy that the queues were last split by, or soon will be.
        self._split_by: Policy | None = None
        self._consume, self._cancel = wrap_consuming(
            self._tasks, consume=self._split, cancel_by_queue=self._cancel_by_queue
        )

    def consumed_queues(self) -> list[str]:
        return self._names

    def follow_policy(self) -> None:
        """Any thread calls this. If `enabled` has changed, the consumer's thread acts on it."""
        policy = self._policy()
        if self._split_by is not None and policy is not self._split_by:
            self._split_by = policy
            self._consumer.call_soon(self._split_again)
            self._on_change()  # It wakes the event loop.

    def _split_again(self) -> None:
        if self._consumer.task_consumer is self._tasks and self._tasks.channel.connection:
            self._split()

    def _split(self, *arguments: Any, **options: Any) -> None:
        policy = self._split_by = self._policy()
        stock = [queue for queue in self._tasks.queues if not routes.is_fair(queue, policy)]
        with self._listing_all_afterwards():
            for queue in self._tasks.queues:
                if routes.is_fair(queue, policy):
                    self._cancel(queue.name)
            if stock:
                self._consume(*arguments, **options)
        self._note_queues()

    def _cancel_by_queue(self, queue: Any) -> None:
        self._cancel(queue)
        self._note_queues()

    @contextlib.contextmanager
    def _listing_all_afterwards(self) -> Iterator[None]:
        """kombu forgets a queue that is cancelled, and consumes all that it knows."""
        queues = self._tasks.queues
        try:
            yield
        finally:
            self._tasks.queues = queues

    def _note_queues(self) -> None:
        queues = list(filter(routes.is_task_queue, self._tasks.queues))
        is_stock = self._tasks.consuming_from
        self.fair_queues = [queue for queue in queues if not is_stock(queue)]
        self.active_queues = [queue.name for queue in queues if is_stock(queue)]
        self._names = [queue.name for queue in queues]
        self._on_change()
