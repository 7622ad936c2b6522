"""A kombu transport that only stores tasks. kombu's producer still serializes and retries them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import kombu
from kombu.transport import base
from kombu.transport import redis as stock

from fairqueue._broker.broker import Broker
from fairqueue._broker.cluster import ping_what_failed
from fairqueue._transport.envelope import METADATA, Message


class StoreChannel(base.StdChannel):  # type: ignore[misc]
    def __init__(self, transport: _Transport) -> None:
        self.connection, self.broker = transport, transport.client.broker
        self.priority_digit = transport.client.priority_digit

    def prepare_message(
        self,
        body: Any,
        priority: int | None,
        content_type: str,
        content_encoding: str,
        headers: dict[str, Any],
        properties: dict[str, Any],
    ) -> Message:
        properties["priority"] = priority or 0
        return {
            "body": body,
            "content-type": content_type,
            "content-encoding": content_encoding,
            "headers": headers,
            "properties": properties,
        }

    def basic_publish(self, message: Message, exchange: str, routing_key: str, **_: Any) -> None:
        message["properties"][METADATA].store(self, message, exchange, routing_key)

    def close(self) -> None:
        """The sockets are the broker's, and stay open."""


class _Transport(base.Transport):  # type: ignore[misc]
    driver_type = driver_name = "redis"
    connection_errors = stock.Transport.connection_errors
    channel_errors = stock.Transport.channel_errors

    def establish_connection(self) -> _Transport:
        # kombu connects again after a failure, and pauses only for as long as connecting fails.
        if self.client.was_opened:
            ping_what_failed(self.client.broker)
        self.client.was_opened = True
        return self

    def close_connection(self, connection: Any) -> None:
        pass

    def create_channel(self, connection: Any) -> StoreChannel:
        return StoreChannel(self)

    def close_channel(self, channel: Any) -> None:
        pass


class StoreConnection(kombu.Connection):  # type: ignore[misc]
    """It has no socket of its own, so it is cheap, and safe across a fork."""

    def __init__(self, broker: Broker, priority_digit: Callable[[Message], int]) -> None:
        super().__init__("store", transport=_Transport)
        self.broker, self.priority_digit, self.was_opened = broker, priority_digit, False
