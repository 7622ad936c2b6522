"""The Redis that an app's broker settings point to, reached as kombu itself would reach it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

from redis import RedisError

from fairqueue._broker.client import CLUSTER_AS_BROKER, Client, PoolServer, is_from_a_cluster
from fairqueue._broker.names import Keys
from fairqueue._errors import PolicyError
from fairqueue._hooks.channel import stock_list, unopened_channel
from fairqueue._process import PerProcess

# A redis-py pool raises when it is exhausted. The client waits for room instead, before it asks.
_UNBOUNDED = 2**31
# Without these a Redis that has frozen, or a host that is gone, would hang `.delay()`.
TIMEOUTS: dict[str, Any] = {"socket_timeout": 4, "socket_connect_timeout": 2}


def has_failover(connection: Any) -> bool:
    """Sentinel's list does not count: it names the sentinels, which redis-py asks by itself."""
    return len(connection.alt) > 1 and connection.transport_cls != "sentinel"


class KombuServer:
    """For everything but publishing, which uses the channels in Celery's own pool.

    TLS, sockets, Sentinel, credentials, health checks and `global_keyprefix` all come from
    kombu's channel.
    """

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        # By timeout.
        self._pools: dict[float | None, Any] = {}
        self._lock = PerProcess(threading.RLock)

    @cached_property
    def connection(self) -> Any:
        connection = self._connect()
        # Any other app has been checked already.
        if connection.transport.driver_type != "redis":
            raise PolicyError(
                "This call reads Redis, and the app is in eager mode with another broker. "
                "For tests that need it, use fairqueue.testing"
            )
        return connection

    @cached_property
    def channel(self) -> Any:
        """For its settings only."""
        return unopened_channel(self.connection)

    @cached_property
    def _keys(self) -> Keys:
        return Keys(self.channel.global_keyprefix)

    def keys(self) -> Keys:
        return self._keys

    def pool(self, timeout_s: float | None) -> Any:
        if (pool := self._pools.get(timeout_s)) is None:
            with self._lock.get():
                channel = unopened_channel(self.connection)
                channel.max_connections = _UNBOUNDED
                if timeout_s:
                    channel.socket_timeout = channel.socket_connect_timeout = timeout_s
                pool = self._pools.setdefault(timeout_s, channel.pool)
        return pool

    def max_connections(self) -> int | None:
        return self.connection.transport_options.get("max_connections")  # type: ignore[no-any-return]

    def alternatives(self) -> int:
        return len(self.connection.alt) - 1 if has_failover(self.connection) else 0

    def move_on(self, failed_pool: Any) -> None:
        with self._lock.get():
            if self.alternatives() and failed_pool in self._pools.values():
                self.connection.maybe_switch_next()
                self._pools = {}

    def stock_list(self, queue: str, step: int) -> str:
        return f"{self._keys.global_prefix}{stock_list(self.channel, queue, step)}"

    def stock_lists(self, queue: str) -> list[str]:
        return [self.stock_list(queue, step) for step in self.channel.priority_steps]

    def describe(self) -> str:
        """The broker's URL, with no password."""
        return str(self.connection.as_uri())


def refuse_cluster_as_broker(connection: Any) -> None:
    """It tries keys of several slots, since a server that only imitates a Cluster serves them."""
    if connection.transport.driver_type != "redis":
        return
    server = KombuServer(lambda: connection)
    pool = server.pool(TIMEOUTS["socket_connect_timeout"])
    try:
        Client(PoolServer(pool)).command("EXISTS", *server.stock_lists("celery"), repeatable=False)
    except (RedisError, OSError) as error:
        if is_from_a_cluster(error):
            raise PolicyError(f"broker_url {CLUSTER_AS_BROKER}") from None
    finally:
        pool.disconnect()
