"""The producer that Celery is given for one task: kombu's own, with the task riding along."""

from __future__ import annotations

from functools import partial
from typing import Any

from fairqueue._celery.publishing.call import warn_of_late_keywords
from fairqueue._transport.connections import Connections, outwaiting_scripts
from fairqueue._transport.envelope import METADATA, read_canvas
from fairqueue._transport.outgoing import OutgoingTask


class TaskProducer:
    """Adds the task to its message after Celery's routers and signals have seen that."""

    def __init__(self, connections: Connections, given: Any, outgoing: OutgoingTask) -> None:
        self._app, self._outgoing = connections.app, outgoing
        self._loan, self._borrowed = connections.producer(given), None
        # The body and options of a message that Celery has announced and that has not been sent.
        self.unsent: tuple[Any, dict[str, Any]] | None = None

    def __enter__(self) -> TaskProducer:
        return self

    def __exit__(self, *error: Any) -> None:
        if self._borrowed is not None:
            self._loan.__exit__(*error)

    @property
    def _producer(self) -> Any:
        """Borrowed at first use, which is after routing. A router may need a connection itself."""
        if self._borrowed is None:
            self._borrowed = self._loan.__enter__()
        return self._borrowed

    @property
    def connection(self) -> Any:
        return self._producer.connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> None:
        if "correlation_id" in options:
            self._publish_task(body, options)
        elif withheld := self._outgoing.withheld:
            # An event says that the task was sent, which is not so yet.
            options["retry"] = False
            withheld.other_sends.append(partial(self._publish_event, body, options))
        else:
            self._publish_event(body, options, self._producer)

    def _publish_event(self, body: Any, options: dict[str, Any], producer: Any) -> None:
        if not self._outgoing.merged_into:  # No task has the id that it names.
            producer.publish(body, **options)

    def _publish_task(self, body: Any, options: dict[str, Any]) -> None:
        self.unsent = body, options
        warn_of_late_keywords(self._outgoing.task.name, options)
        self._outgoing.times = body if isinstance(body, dict) else options["headers"]
        read_canvas(self._outgoing.task, body)
        self._send(body, options)
        self.unsent = None

    def _send(self, body: Any, options: dict[str, Any]) -> None:
        options[METADATA] = self._outgoing
        options["declare"] = self._to_declare(options["exchange"], options["declare"] or ())
        producer = self._producer
        outwaiting_scripts(producer.connection, partial(producer.publish, body, **options))

    def _to_declare(self, exchange: Any, entities: Any) -> list[Any]:
        if not exchange:
            declared = self.connection.declared_entities
            # kombu would skip these too, after spending an eighth of a publish on each.
            return [one for one in entities if hash(one) not in declared]
        # Celery leaves a Broadcast undeclared, and kombu would then take its exchange as direct.
        name = getattr(exchange, "name", exchange)
        known = (queue.exchange for queue in list(self._app.amqp.queues.values()))
        return [*entities, *(one for one in known if one.name == name and one.type == "fanout")]
