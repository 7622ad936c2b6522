"""The connections of an app whose store is apart from its broker. The broker's are left stock."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

from kombu.exceptions import OperationalError

from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE, Client
from fairqueue._errors import Refused
from fairqueue._transport.connections import Connections
from fairqueue._transport.priorities import BrokerPriorities
from fairqueue._transport.store_channel import StoreConnection

T = TypeVar("T")


def _place_of(connection: Any) -> object:
    """Equal for two connections to one broker, whether or not they have been opened."""
    prefix = connection.transport_options.get("global_keyprefix")
    if connection.alt:
        return frozenset(connection.alt), prefix
    info = connection.info()
    host = "127.0.0.1" if info["hostname"] == "localhost" else info["hostname"]
    return host, info["port"], info["virtual_host"], prefix


class StoreConnections(Connections):
    def __init__(self, app: Any, broker: Broker) -> None:
        self.app, self.broker, self.priorities = app, broker, BrokerPriorities(app)
        # A publish has retries of its own, so its client does not try again after a timeout.
        # On a Cluster it is patient all the same, to wait for a shard that is moving.
        client = Client(broker.client.server, patient=broker.is_sharded)
        self.publishing_broker = broker.through(client)
        # A list, since `pop` is one step for any thread.
        self.idle_producers: list[Any] = []

    @cached_property
    def _places(self) -> set[object]:
        return set(
            map(_place_of, (self.app.connection_for_write(), self.app.connection_for_read()))
        )

    def owns(self, connection: Any) -> bool:
        place = _place_of(connection)
        return place in self._places or place == _place_of(self.app.connection_for_write())

    def producer(self, given: Any = None) -> contextlib.AbstractContextManager[Any]:
        return self.app.producer_or_acquire(given)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def store_producer(self) -> Iterator[Any]:
        """One that has failed is not used again."""
        try:
            producer = self.idle_producers.pop()
        except IndexError:
            connection = StoreConnection(self.publishing_broker, self.priorities.digit_of)
            producer = self.app.amqp.Producer(connection, auto_declare=False)
        try:
            yield producer
        except Refused:
            self.idle_producers.append(producer)
            raise
        self.idle_producers.append(producer)

    def with_retries(
        self,
        attempt: Callable[[Broker], T],
        producer: Any = None,
        options: Mapping[str, Any] | None = None,
    ) -> T:
        """It raises with the words of the last attempt, and not of a later try to connect."""
        failures: list[Exception] = []

        def noting_failure() -> T:
            try:
                return attempt(held.channel.broker)
            except UNREACHABLE as error:
                failures.append(error)
                raise

        try:
            with self.store_producer() as held:
                return self._retrying(held, noting_failure, options)
        except OperationalError:
            if not failures:
                raise
            raise OperationalError(str(failures[-1])) from failures[-1]
