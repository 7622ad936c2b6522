"""With a store: publishes a queue's waiting tasks to Celery's broker, for a rollback.

They first move, atomically, to a list in the store that no worker reads. Each leaves that list
once the broker has it, so an interruption loses none, and can repeat one.
"""

from __future__ import annotations

from typing import Any

from kombu import Queue
from kombu.exceptions import OperationalError

from fairqueue._broker import moving
from fairqueue._broker.broker import Broker
from fairqueue._broker.tasks import StoredTask
from fairqueue._transport import envelope
from fairqueue._transport.envelope import METADATA

# kombu sets the route anew. RabbitMQ would count an expiry again, and refuse another's user id.
_STALE_PROPERTIES = ("delivery_info", "expiration", "user_id")


class BrokerFailedError(Exception):
    """Celery's broker failed, as against the store."""


def _publish(producer: Any, queue: str, raw: bytes) -> None:
    try:
        message = envelope.from_stock(raw)
    except (ValueError, TypeError, KeyError):
        producer.publish(raw, routing_key=queue, content_type="application/data")
        return
    properties = {k: v for k, v in message["properties"].items() if k not in _STALE_PROPERTIES}
    producer.publish(
        message["body"],
        routing_key=queue,
        content_type=message["content-type"],
        content_encoding=message["content-encoding"],
        headers=message["headers"] | {METADATA: properties.pop(METADATA, {})},
        **properties,
    )


class Ejection:
    def __init__(self, app: Any, broker: Broker) -> None:
        self._app, self._broker = app, broker

    def eject(self, queue: str) -> int:
        connection = self._app.connection_for_write()
        if connection.transport.driver_type == "amqp":
            connection = self._app.connection_for_write(transport_options={"confirm_publish": True})
        with connection:
            try:
                connection.ensure_connection(max_retries=len(connection.alt), interval_start=0)
                producer = self._app.amqp.Producer(connection, auto_declare=False)
                self._declare(producer, queue)
            except (
                OperationalError,
                *connection.connection_errors,
                *connection.channel_errors,
            ) as error:
                raise BrokerFailedError(str(error)) from error
            return sum(self._eject(shard, queue, producer) for shard in self._broker.shards)

    def _declare(self, producer: Any, queue: str) -> None:
        """One that only `-Q` names has the arguments that Celery gave it there."""
        try:
            known = self._app.amqp.queues[queue]
        except KeyError:
            known = Queue(queue)
        producer.maybe_declare(known)

    def _eject(self, shard: Broker, queue: str, producer: Any) -> int:
        key, sent = shard.keys.queue(queue, "ejected"), 0

        def convert(stored: StoredTask) -> tuple[str, bytes]:
            return key, envelope.to_stock(stored)

        moving.eject(shard, queue, convert)
        while raw := shard.run("command", "LINDEX", key, -1):
            try:
                _publish(producer, queue, raw)
            except Exception as error:
                raise BrokerFailedError(str(error)) from error
            shard.run("command", "LREM", key, -1, raw)
            sent += 1
        return sent
