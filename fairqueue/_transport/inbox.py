"""Takes messages from Celery's broker, where they stay until they are acknowledged.

An inbox asks for messages, and subscribes to nothing. A subscription would have to be cancelled
whenever a queue is full, and each time its prefetched messages would count as delivered.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from queue import Empty
from typing import Any

from kombu import compression
from kombu.transport import virtual

from fairqueue._transport.envelope import Message

BATCH_BYTES = 2**19
# Well under any visibility timeout in use: SQS's own default is 30 s.
_LONGEST_HOLD_S = 10.0
# What a broker adds to a message on its way, or kombu has in two places.
_BROKERS_HEADERS = ("redelivered", "x-delivery-count")
_BROKERS_PROPERTIES = (
    "application_headers", "body_encoding", "content_encoding", "content_type", "delivery_tag",
)  # fmt: skip


@dataclass(eq=False)
class Received:
    # None if it is no message of kombu's.
    message: Message | None
    raw: bytes
    # What the inbox acknowledges it by.
    handle: Any
    # Set if the broker gives each message an id.
    broker_id: str | None = None
    is_redelivered: bool = False
    # Counted only by a broker that gives up on a message after some number of them.
    deliveries: int = 0

    @property
    def may_be_repeat(self) -> bool:
        """Without an id, two calls with one task id and body look alike, and both must run."""
        return self.is_redelivered or self.broker_id is not None

    def digest(self, queue: str) -> str:
        """The same for each delivery of the message."""
        headers = self.message["headers"] if self.message else {}
        names = repr((queue, self.broker_id, headers.get("id"), headers.get("retries"))).encode()
        return hashlib.blake2b(
            names + (b"" if self.broker_id else self.raw), digest_size=12
        ).hexdigest()


def without_brokers_marks(message: Message) -> Message:
    for name in _BROKERS_HEADERS:
        message["headers"].pop(name, None)
    properties = message["properties"]
    for name in _BROKERS_PROPERTIES:
        properties.pop(name, None)
    route = properties.get("delivery_info") or {}
    properties["delivery_info"] = {key: route.get(key, "") for key in ("exchange", "routing_key")}
    return message


def _bytes_of(taken: Any) -> bytes:
    if not isinstance(taken.body, str):
        return bytes(taken.body or b"")
    try:
        return taken.body.encode(taken.content_encoding or "utf-8")  # py-amqp has decoded it.
    except (LookupError, UnicodeError):
        return taken.body.encode(errors="replace")


def _received(taken: Any) -> Received:
    """From kombu's own message."""
    route, raw = taken.delivery_info or {}, _bytes_of(taken)
    received = Received(None, raw, taken, is_redelivered=bool(route.get("redelivered")))
    with contextlib.suppress(Exception):
        if not taken.errors:
            method = taken.headers.get("compression")
            received.deliveries = int(taken.headers.get("x-delivery-count", -1)) + 1
            message = {
                "body": compression.compress(raw, method)[0] if method else raw,
                "content-type": taken.content_type,
                "content-encoding": taken.content_encoding,
                "headers": dict(taken.headers),
                "properties": {**taken.properties, "delivery_info": route},
            }
            received.message = without_brokers_marks(message)
    return received


class Inbox:
    """For RabbitMQ, and any transport that has no inbox of its own. It belongs to one thread."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._channel = connection.channel()
        self._declared: set[str] = set()
        self._is_virtual = isinstance(self._channel, virtual.Channel)

    @property
    def longest_hold_s(self) -> float:
        """A message that is held for longer may be given to another worker meanwhile."""
        timeout_s = self._connection.transport_options.get("visibility_timeout")
        return min(_LONGEST_HOLD_S, float(timeout_s) / 2) if timeout_s else _LONGEST_HOLD_S

    @property
    def least_rest_s(self) -> float:
        """After finding a queue empty. SQS charges for each look."""
        return getattr(self._connection.transport, "polling_interval", None) or 0

    def take(self, queue: Any, most: int) -> list[Received]:
        if queue.name not in self._declared:
            queue(self._channel).declare()
            self._declared.add(queue.name)
        return list(self._take(queue, most))

    def _take(self, queue: Any, most: int) -> Iterator[Received]:
        bound, size = queue(self._channel), 0
        for _ in range(most):
            if size > BATCH_BYTES or (taken := bound.get(no_ack=False)) is None:
                return
            received = _received(taken)
            if self._is_virtual:
                received.broker_id = str(taken.delivery_tag)
            size += len(received.raw)
            yield received

    def acknowledge(self, messages: list[Received]) -> None:
        """It returns once the broker has the acknowledgements."""
        for received in messages:
            received.handle.ack()
        self._channel.basic_qos(0, 0, False)  # AMQP answers no ack, but does answer this.

    def give_back(self, messages: list[Received]) -> None:
        for received in messages:
            received.handle.requeue()

    def recover_abandoned(self) -> None:
        """Puts back what a dead worker held, if the broker does not do that by itself."""

    def close(self) -> None:
        self._connection.release()

    def abandon(self) -> None:
        """Closes after a failure, without waiting for the broker."""
        self._connection.collect()


class SqsInbox(Inbox):
    """kombu fetches ten at a time only for a consumer, so it is one for the length of a call."""

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        # It would poll on the worker's event loop, and keep the other queues waiting for 10 s.
        self._channel.hub, self._channel.wait_time_seconds = None, 0

    def _take(self, queue: Any, most: int) -> Iterator[Received]:
        channel, taken = self._channel, list[Any]()
        channel.basic_consume(queue.name, False, taken.append, "intake")
        try:
            with contextlib.suppress(Empty):
                channel.drain_events()
        finally:
            channel.basic_cancel("intake")
        for one in taken:
            received, own = _received(one), one.delivery_info["sqs_message"]
            received.broker_id = own["MessageId"]
            received.deliveries = int(own.get("Attributes", {}).get("ApproximateReceiveCount", 1))
            yield received
