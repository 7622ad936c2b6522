"""The last steps of a publish: a task's message has reached the channel, and is stored."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fairqueue._broker.publishing import Batch
from fairqueue._broker.refusals import RecentRefusals
from fairqueue._broker.tasks import NewTask
from fairqueue._transport import envelope
from fairqueue._transport.envelope import METADATA, Message

logger = logging.getLogger("fairqueue")


@dataclass
class Withheld:
    """What is kept back until all of a group, a chord or a fan-out is known and admitted."""

    batch: Batch
    # Messages for stock lists, broadcasts and events. Each is called with a producer.
    other_sends: list[Callable[[Any], object]] = field(default_factory=list)


class OutgoingTask:
    """Rides through kombu's producer as a property of the message, and outlasts its retries."""

    def __init__(self, task: NewTask, refusals: RecentRefusals, withheld: Withheld | None) -> None:
        self.task, self.withheld = task, withheld
        # Where Celery has put `eta` and `expires`: the headers, or in protocol 1 the body.
        self.times: Mapping[str, Any] = {}
        # Those of its queues that are fair, once it has been routed.
        self.fair_queues: list[str] = []
        self._refusals = refusals
        self._batch: Batch | None = None
        self._is_stored = False

    @property
    def merged_into(self) -> str | None:
        """The id of the waiting task that this one was merged into, once it has been stored."""
        batch = self.withheld.batch if self.withheld else self._batch
        return batch.merged_into if batch else None

    def send(self, channel: Any, message: Message, exchange: str, routing_key: str) -> None:
        """Stores the task in each fair queue that it is routed to, and leaves the rest to kombu."""
        queues, policy = channel.routed_queues(exchange, routing_key), channel.broker.policy()
        fair = self.fair_queues = [queue for queue in queues or () if policy._queue(queue).enabled]
        if fair:
            self.store(channel, message, exchange, routing_key)
        if fair and len(fair) == len(queues):
            return
        self.check_may_skip_store()
        if queues == []:
            logger.warning(
                "Task %r[%r] will not run: no queue is bound to exchange %r by routing key %r",
                *(self.task.name, self.task.task_id, exchange, routing_key),
            )
        others = [("", queue) for queue in queues if queue not in fair] if fair else None
        for place in others or [(exchange, routing_key)]:
            self._send_as_stock(channel, message, *place)

    def store(self, channel: Any, message: Message, exchange: str, routing_key: str) -> None:
        """Stores the task in its `fair_queues`, once however often it is called."""
        if not self._is_stored:
            route = {"exchange": exchange, "routing_key": routing_key}
            self._store(channel, _with_properties(message, delivery_info=route), self.fair_queues)
            self._is_stored = True

    def check_may_skip_store(self) -> None:
        if self.task.item and not self.task.is_started:
            raise ValueError("a fan-out's items need a fair queue, not a stock list or a broadcast")

    def _store(self, channel: Any, message: Message, queues: list[str]) -> None:
        task, broker = self.task, channel.broker
        if self._batch is None:
            task.queue = queues[0]
            task.priority = channel.priority_digit(message)
            envelope.read_times(task, self.times, broker.now())
            copies = [task] + [replace(task, queue=queue) for queue in queues[1:]]
            for copy in copies:
                envelope.pack(message, copy)
            if self.withheld:
                self.withheld.batch.add(copies)
                return
            self._batch = Batch(started=task.is_started)
            self._batch.add(copies)
        # After a lost reply the task may have been accepted, which only Redis knows.
        # A call that is merged may pass where another was refused.
        may_merge = bool(task.flow and task.flow.get("merges"))
        may_recall = not (task.is_started or may_merge or self._batch.awaits_reply)
        verdict = self._refusals.recall(task.queue, task.tenant, task.cost) if may_recall else None
        if not verdict:
            verdict = self._batch.commit(broker)
            self._refusals.note(task.tenant, task.cost, verdict)
        if verdict:
            raise verdict.to_error()

    def _send_as_stock(self, channel: Any, message: Message, exchange: str, key: str) -> None:
        def send(on_channel: Any) -> None:
            # kombu changes the message that it is given, and may be given it again.
            own = {METADATA: envelope.stock_metadata(self.task), "delivery_info": {}}
            on_channel.basic_publish(_with_properties(message, **own), exchange, key)

        if self.withheld:
            self.withheld.other_sends.append(lambda producer: send(producer.channel))
        else:
            send(channel)


def _with_properties(message: Message, **changes: Any) -> Message:
    return {**message, "properties": {**message["properties"], **changes}}
