"""The producer that Celery is given for one task: kombu's own, with the task riding along."""

from __future__ import annotations

from typing import Any

from fairqueue._transport.envelope import METADATA
from fairqueue._transport.outgoing import OutgoingTask


class TaskProducer:
    """Adds the task to its message after Celery's routers and signals have seen that."""

    def __init__(self, producer: Any, outgoing: OutgoingTask, queues: Any) -> None:
        self._producer, self._outgoing, self._queues = producer, outgoing, queues
        self.connection = producer.connection
        # The body and options of a message that Celery has announced and that has not been sent.
        self.unsent: tuple[Any, dict[str, Any]] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> None:
        if "correlation_id" in options:
            self._publish_task(body, options)
        elif withheld := self._outgoing.withheld:
            # An event says that the task was sent, which is not so yet.
            options["retry"] = False
            withheld.other_sends.append(lambda producer: producer.publish(body, **options))
        else:
            self._producer.publish(body, **options)

    def _publish_task(self, body: Any, options: dict[str, Any]) -> None:
        self.unsent = body, options
        self._outgoing.times = body if isinstance(body, dict) else options["headers"]
        options[METADATA] = self._outgoing
        options["declare"] = self._to_declare(options["exchange"], options["declare"] or ())
        self._producer.publish(body, **options)
        self.unsent = None

    def _to_declare(self, exchange: Any, entities: Any) -> list[Any]:
        if not exchange:
            # kombu would skip these too, after spending an eighth of a publish on each.
            return [one for one in entities if hash(one) not in self.connection.declared_entities]
        # Celery leaves a Broadcast undeclared, and kombu would then take its exchange as direct.
        name = getattr(exchange, "name", exchange)
        known = (queue.exchange for queue in list(self._queues.values()))
        return [*entities, *(one for one in known if one.name == name and one.type == "fanout")]
