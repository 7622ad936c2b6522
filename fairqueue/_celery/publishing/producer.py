"""The producer that Celery is given for one task.

A task for a named queue goes straight to the broker's script. kombu's own producer, with its pool,
its declarations and its base64, is taken only for what needs it: exchanges, stock lists and events.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from kombu import compression as compressors
from kombu import serialization
from kombu.entity import maybe_delivery_mode

from fairqueue._broker.publishing import Batch
from fairqueue._transport.envelope import TERMS, Message
from fairqueue._transport.outbox import Bundle, Outbox
from fairqueue._transport.tickets import Ticket

# Keywords of kombu's `publish` that are not properties of the message.
_HOW_TO_SEND = frozenset({
    "exchange", "routing_key", "declare", "mandatory", "immediate", "headers",
    "serializer", "compression", "content_type", "content_encoding",
    "retry", "retry_policy", "timeout", "confirm_timeout",
})  # fmt: skip


def _message(body: Any, options: Mapping[str, Any], route: dict[str, str]) -> Message:
    properties = {key: value for key, value in options.items() if key not in _HOW_TO_SEND}
    properties["delivery_mode"] = maybe_delivery_mode(options["delivery_mode"])
    properties["priority"], properties["delivery_info"] = options.get("priority") or 0, route
    if (expiration := properties.pop("expiration", None)) is not None:
        properties["expiration"] = str(int(expiration * 1000))
    content_type, content_encoding, body = serialization.dumps(body, options["serializer"])
    headers = options["headers"]
    if options["compression"]:
        body, headers["compression"] = compressors.compress(body, options["compression"])
    return {
        "body": body,
        "content-type": content_type,
        "content-encoding": content_encoding,
        "headers": headers,
        "properties": properties,
    }


class FairProducer:
    def __init__(self, outbox: Outbox, ticket: Ticket, bundle: Bundle | None, given: Any) -> None:
        self.outbox, self.ticket, self.bundle = outbox, ticket, bundle
        self.connection = outbox.server.connection
        # Options that only steer Celery, which it would pass on as properties.
        self.hints: tuple[str, ...] = ()
        self._stock = given
        self._held: contextlib.ExitStack | None = None
        self._publication: Batch | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock_producer(), name)

    def close(self) -> None:
        if self._held:
            self._held.close()

    def revive(self, channel: Any) -> None:
        """Celery calls this between its own retries. The broker's client reconnects by itself."""

    def publish(self, body: Any, **options: Any) -> None:
        if "correlation_id" in options:
            self.publish_task(body, options)
        else:
            self._by_kombu(lambda producer: producer.publish(body, **options))  # An event.

    def publish_task(self, body: Any, options: dict[str, Any]) -> None:
        for hint in self.hints:
            options.pop(hint, None)
        exchange, key = (
            getattr(options["exchange"], "name", options["exchange"]),
            options["routing_key"],
        )
        policy = options["retry_policy"] if options["retry"] else {"max_retries": 0}
        queues = [key]
        if exchange:
            # A group holds a producer while it waits for its turn, so all take them in that order.
            self._stock_producer()
            queues = self.outbox.with_retries(lambda: self._route(exchange, options), policy)
        rules = self.outbox.broker.policy()
        fair = [queue for queue in queues or () if rules._queue(queue).enabled]
        if fair:
            message = _message(body, options, {"exchange": exchange, "routing_key": key})
            self.outbox.with_retries(lambda: self._enqueue(message, fair), policy)
            if len(fair) == len(queues):
                return
        if "item" in self.ticket.carried and not self.ticket.started:
            raise ValueError("a fan-out's items need a fair queue, not a stock list or a broadcast")
        options[TERMS] = self.ticket.stock_terms()
        routes = (
            [{"exchange": "", "routing_key": q} for q in queues if q not in fair] if fair else [{}]
        )
        self._by_kombu(lambda producer: [producer.publish(body, **options | r) for r in routes])

    def _stock_producer(self) -> Any:
        if self._stock is None:
            self._held = contextlib.ExitStack()
            self._stock = self._held.enter_context(self.outbox.app.producer_or_acquire())
        return self._stock

    def _by_kombu(self, send: Callable[[Any], object]) -> None:
        if self.bundle:
            self.bundle.afterwards.append(send)
        else:
            send(self._stock_producer())

    def _route(self, exchange: str, options: dict[str, Any]) -> list[str] | None:
        """The queues that are bound to the exchange, or None for a broadcast."""
        for queue in list(self.outbox.app.amqp.queues.values()):
            if queue.exchange.name == exchange and queue.exchange.type == "fanout":
                # Celery leaves it undeclared, and kombu would then take it as a direct one.
                options["declare"] = [*(options["declare"] or ()), queue.exchange]
                return None
        producer = self._stock_producer()
        for entity in options["declare"] or ():
            producer.maybe_declare(entity)
        return producer.channel.routed_queues(exchange, options["routing_key"])  # type: ignore[no-any-return]

    def _enqueue(self, message: Message, queues: list[str]) -> None:
        """May be repeated after a lost reply."""
        outbox, ticket = self.outbox, self.ticket
        if self._publication is None:
            priority, now_s = outbox.server.channel.priority_step(message), outbox.broker.now()
            arrivals = [ticket.arrival(message, queue, priority, now_s) for queue in queues]
            if self.bundle:
                self.bundle.batch.add(arrivals)
                return
            self._publication = Batch(outbox.broker, started=ticket.started)
            self._publication.add(arrivals)
        verdict = not ticket.started and outbox.refusals.recall(
            queues[0], ticket.tenant, ticket.cost
        )
        if not verdict:
            verdict = self._publication.commit()
            outbox.refusals.note(ticket.tenant, ticket.cost, verdict)
        if verdict:
            raise verdict.to_error()
