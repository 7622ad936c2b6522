"""kombu's Redis transport: it stores, counts and purges fair tasks. The puller fetches them.

The transport is chosen for the whole process, so it acts as kombu's own on any connection that
does not carry an app's marker.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from kombu.transport import redis as stock
from redis import exceptions

from fairqueue._broker import admin
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import (
    CLUSTER_AS_BROKER,
    Client,
    PoolServer,
    is_from_a_cluster,
    is_out_of_memory,
)
from fairqueue._broker.names import Keys
from fairqueue._errors import PolicyError
from fairqueue._hooks.channel import ChannelHooks, alias_transports
from fairqueue._transport import priorities
from fairqueue._transport.channel_pool import ChannelPool
from fairqueue._transport.envelope import METADATA, Message
from fairqueue._transport.outgoing import OutgoingTask
from fairqueue._transport.server import has_failover

MARKER = "fairqueue"
SCHEMES = ("redis", "rediss", "sentinel")
_brokers: dict[str, Broker] = {}


def register(broker: Broker) -> str:
    """Installs the transport, and returns the marker that leads connections to this broker."""
    paths = dict.fromkeys(SCHEMES, f"{__name__}:Transport")
    alias_transports(paths | {"sentinel": f"{__name__}:SentinelTransport"})
    marker = str(len(_brokers))
    _brokers[marker] = broker
    return marker


class _QoS(stock.QoS):  # type: ignore[misc]
    """It sees only messages from stock lists: a leased task never enters kombu's `unacked`."""

    def restore_visible(self, *arguments: Any, **options: Any) -> None:
        # It begins by taking a lock, which a full Redis refuses.
        self.channel.despite_full(functools.partial(super().restore_visible, *arguments, **options))


class FairChannel(ChannelHooks, stock.Channel):  # type: ignore[misc]
    QoS = _QoS
    # Set on a worker's task channel, whose enabled queues are then left to the worker's puller.
    on_consume: Callable[[], None] | None = None
    _stock_queues: list[str] | None = None

    def __init__(self, transport: Any, **options: Any) -> None:
        self.broker: Broker | None = None
        self._keeping_pool = ChannelPool(self)
        super().__init__(transport, **options)
        if broker := _brokers.get(transport.client.transport_options.get(MARKER)):
            server = PoolServer(self._keeping_pool, Keys(self.global_keyprefix))
            # After a timeout kombu would go to the next server, which would store a task again.
            self.broker = broker.through(Client(server, patient=has_failover(transport.client)))

    def conn_or_acquire(self, client: Any = None) -> Any:
        self._keeping_pool.give_back()  # Or kombu would open one more.
        return super().conn_or_acquire(client)

    def basic_publish(self, message: Message, exchange: str, routing_key: str, **how: Any) -> Any:
        outgoing = message["properties"].get(METADATA)
        if isinstance(outgoing, OutgoingTask):
            return outgoing.send(self, message, exchange, routing_key)
        return super().basic_publish(message, exchange, routing_key, **how)

    def priority_digit(self, message: Message) -> int:
        return priorities.digit_of(self.priority_step(message), self.priority_steps)

    @property
    def active_queues(self) -> Any:
        """The queues that kombu reads as stock lists."""
        if not (self.on_consume and self.broker):
            return super().active_queues
        policy = self.broker.policy()
        queues = [name for name in self.consumed_queues() if not policy._queue(name).enabled]
        if queues != self._stock_queues:
            self._stock_queues = queues
            self.stock_queues_changed()
        return queues

    def basic_consume(self, queue: str, *arguments: Any, **options: Any) -> Any:
        tag = super().basic_consume(queue, *arguments, **options)
        if self.on_consume:
            self.on_consume()
        return tag

    def fair_size(self, queue: str) -> int:
        return admin.count_waiting(self.broker, queue) if self.broker else 0

    def fair_purge(self, queue: str) -> int:
        return admin.purge(self.broker, queue) if self.broker else 0

    def despite_full(self, attempt: Callable[[], Any], *commands: tuple[str, ...]) -> Any:
        try:
            return attempt()
        except exceptions.ResponseError as error:
            if self.broker and is_from_a_cluster(error):
                raise PolicyError(f"broker_url {CLUSTER_AS_BROKER}") from None
            if not (self.broker and is_out_of_memory(error)):
                raise
        prefix = self.broker.keys.global_prefix
        replies = [
            (verb, self.broker.run("command", verb, prefix + key, *rest))
            for verb, key, *rest in commands
        ]
        return sum(reply for verb, reply in replies if verb == "LLEN")


class FairSentinelChannel(FairChannel, stock.SentinelChannel):  # type: ignore[misc]
    pass


class Transport(stock.Transport):  # type: ignore[misc]
    Channel = FairChannel


class SentinelTransport(stock.SentinelTransport):  # type: ignore[misc]
    Channel = FairSentinelChannel
