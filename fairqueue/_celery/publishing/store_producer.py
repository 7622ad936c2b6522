"""The producer for one task of an app that has a store: a fair task never touches the broker."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

from kombu import Queue
from kombu.exceptions import OperationalError

from fairqueue._celery.publishing.producer import TaskProducer
from fairqueue._transport import envelope, routes
from fairqueue._transport.envelope import METADATA
from fairqueue._transport.outgoing import OutgoingTask
from fairqueue._transport.store_connections import StoreConnections


def _publish(producer: Any, body: Any, options: dict[str, Any]) -> None:
    """Celery translates the errors of the connection that it is shown, which is the store's."""
    connection = producer.connection
    try:
        producer.publish(body, **options)
    except (
        *connection.recoverable_connection_errors,
        *connection.recoverable_channel_errors,
    ) as error:
        raise OperationalError(str(error)) from error


class StoreTaskProducer(TaskProducer):
    """The broker's producer is borrowed only if something needs it, such as an event."""

    def __init__(self, connections: StoreConnections, given: Any, outgoing: OutgoingTask) -> None:
        self._connections, self._given, self._outgoing = connections, given, outgoing
        self._app, self._loans = connections.app, contextlib.ExitStack()
        self._of_store = self._loans.enter_context(connections.store_producer())
        self._borrowed, self.unsent = None, None

    def __exit__(self, *error: Any) -> None:
        self._loans.__exit__(*error)

    @property
    def _producer(self) -> Any:
        if self._borrowed is None:
            self._borrowed = self._loans.enter_context(self._connections.producer(self._given))
        return self._borrowed

    @property
    def connection(self) -> Any:
        return self._of_store.connection

    def revive(self, _: object) -> None:
        """Celery calls this between its own tries of a callback's publish."""
        if self._borrowed is not None:
            self._borrowed.connection.collect()
            self._borrowed.revive(self._borrowed.connection)

    def _publish_event(self, body: Any, options: dict[str, Any], producer: Any) -> None:
        if not self._outgoing.merged_into:
            _publish(producer, body, options)

    def _send(self, body: Any, options: dict[str, Any]) -> None:
        outgoing, policy = self._outgoing, self._connections.broker.policy()
        route, queues = self._route(options)
        fair = [queue.name for queue in queues if routes.is_fair(queue, policy)]
        if fair:
            outgoing.fair_queues = fair
            own = {METADATA: outgoing, "declare": None}
            self._of_store.publish(body, **options | route | own)
        if fair and len(fair) == len(queues):
            return
        outgoing.check_may_skip_store()
        options["headers"] = {
            **options["headers"],
            METADATA: envelope.stock_metadata(outgoing.task),
        }
        others = [
            {"exchange": "", "routing_key": queue.name, "declare": [queue]}
            for queue in queues
            if fair and queue.name not in fair
        ]
        for place in others or [self._declaring_broadcast(options)]:
            if withheld := outgoing.withheld:
                later = options | place | {"retry": False}
                withheld.other_sends.append(partial(_publish, body=body, options=later))
            else:
                _publish(self._producer, body, options | place)

    def _route(self, options: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
        """The route to store with the task, and the queues that it leads to."""
        known, key = self._app.amqp.queues, options["routing_key"]
        declared = [one for one in options["declare"] or () if isinstance(one, Queue)]
        exchange = getattr(options["exchange"], "name", options["exchange"])
        if not exchange:
            named = next((one for one in declared if one.name == key), None) or known.get(key)
            return {}, [named or Queue(key)] if key else []
        queues = [*list(known.values()), *declared]
        exchange, key = routes.without_delay(queues, exchange, key or "")
        route = {"exchange": exchange, "routing_key": key}
        return route, routes.routed_queues(queues, exchange, key)

    def _declaring_broadcast(self, options: dict[str, Any]) -> dict[str, Any]:
        if not options["exchange"]:
            return {}
        return {"declare": self._to_declare(options["exchange"], options["declare"] or ())}
