"""Sends one command at a time on redis-py's pooled connections, safely across threads and forks.

redis-py's own client class costs more for each command than most of the scripts do, and it repeats
commands by its own rules. Here the caller says whether a command may be repeated.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import redis
from redis import exceptions

from fairqueue._broker.names import Keys
from fairqueue._process import PerProcess

Argument = bytes | str | int | float
CLUSTER_AS_BROKER = (
    "is a node of a Cluster, which cannot be Celery's broker. Give it as "
    'store="redis+cluster://HOST:PORT", and set broker_url to RabbitMQ or a single Redis'
)
# Redis cannot be reached, as against having answered with an error.
UNREACHABLE = (exceptions.ConnectionError, exceptions.TimeoutError, OSError)
# A server is left for the next in a failover list only when it has been silent for this long.
_SILENCE_S = 5.0
_BUSY_PAUSE_S = 0.05
# Before 5.3, redis-py's pools want a command's name, which they ignore. Later they warn of one.
_COMMAND_NAME = ("",) if redis.VERSION < (5, 3) else ()


class Server(Protocol):
    """Where the broker is. It is asked as late as possible, since Celery is configured late."""

    def keys(self) -> Keys: ...

    def pool(self, timeout_s: float | None) -> Any:
        """A redis-py pool with this timeout, or with the configured one."""

    def max_connections(self) -> int | None:
        """How many commands one client may have under way at once, if that is limited."""

    def alternatives(self) -> int:
        """How many other servers its failover list has."""

    def move_on(self, failed_pool: Any) -> None:
        """Goes to the next server in the failover list, unless another thread has done so."""


@runtime_checkable
class Sharded(Protocol):
    """A `Server` that takes no command itself."""

    def shard_clients(self, timeout_s: float | None, patient: bool) -> list[Client]: ...


class PoolServer:
    """The server behind one redis-py pool. Timeouts and failover are up to the pool's owner."""

    def __init__(self, pool: Any, keys: Keys | None = None) -> None:
        self._pool, self._keys = pool, keys or Keys()

    def keys(self) -> Keys:
        return self._keys

    def pool(self, timeout_s: float | None) -> Any:
        return self._pool

    def max_connections(self) -> None:
        return None

    def alternatives(self) -> int:
        return 0

    def move_on(self, failed_pool: Any) -> None:
        return None


def _pack(words: Sequence[Argument]) -> bytes:
    parts: list[bytes | int] = [len(words)]
    for word in words:
        data = word if type(word) is bytes else str(word).encode()
        parts += len(data), data
    return (b"*%d\r\n" + b"$%d\r\n%b\r\n" * len(words)) % tuple(parts)


class Client:
    """It tries again when a connection breaks, and after a timeout too if it is `patient`."""

    def __init__(
        self, server: Server, timeout_s: float | None = None, *, patient: bool = False
    ) -> None:
        self.server = server
        # False once the server has refused Redis Functions.
        self.has_functions = True
        self._timeout_s, self._patient = timeout_s, patient
        self._room = PerProcess(self._make_room)
        self._silent_since: float | None = None
        # On a Cluster, one like it for each shard.
        self.shards = (
            server.shard_clients(timeout_s, patient) if isinstance(server, Sharded) else []
        )

    def command(self, *words: Argument, repeatable: bool = True) -> Any:
        """The reply. A command that is not `repeatable` is sent at most once."""
        if (room := self._room.get()) is None:
            return self._send(_pack(words), repeatable)
        if not room.acquire(timeout=self._timeout_s):
            raise exceptions.TimeoutError("all of max_connections are in use")
        try:
            return self._send(_pack(words), repeatable)
        finally:
            room.release()

    def wait(self, *words: Argument) -> Any:
        """The reply to a blocking command, which must not keep others from `max_connections`."""
        return self._send(_pack(words), True)

    def new_connection(self) -> Any:
        """A connection of the caller's own, outside the pool."""
        pool = self.server.pool(self._timeout_s)
        connection = pool.connection_class(**pool.connection_kwargs)
        connection.connect()  # With Sentinel, only this looks for the master.
        return connection

    def close(self) -> None:
        for client in self.shards or [self]:
            client.server.pool(self._timeout_s).disconnect(inuse_connections=False)

    def _make_room(self) -> threading.Semaphore | None:
        most = self.server.max_connections()
        return threading.Semaphore(most) if most else None

    def _send(self, packed: bytes, repeatable: bool) -> Any:
        """Tries twice on a server, and then in the same way on the rest of the failover list."""
        failures = 0
        while True:
            pool, connection = self.server.pool(self._timeout_s), None
            try:
                connection = take_connection(pool)
                reply = exchange(pool, connection, packed)
            except UNREACHABLE as error:
                # What broke this connection has most likely broken the idle ones too.
                pool.disconnect(inuse_connections=False)
                if isinstance(error, exceptions.TimeoutError) and not self._patient:
                    self._note_silence(pool)
                    raise
                if connection and not repeatable:
                    raise
                failures += 1
                if failures % 2 == 0:
                    self.server.move_on(pool)
                    if failures // 2 > self.server.alternatives():
                        raise
            else:
                self._silent_since = None
                return reply

    def _note_silence(self, pool: Any) -> None:
        now_s = time.monotonic()
        self._silent_since = self._silent_since or now_s
        if now_s - self._silent_since >= _SILENCE_S:
            self._silent_since = None
            self.server.move_on(pool)


def take_connection(pool: Any) -> Any:
    """Its errors say which server it is, since the store need not be Celery's broker."""
    try:
        return pool.get_connection(*_COMMAND_NAME)
    except exceptions.AuthenticationError as error:
        raise exceptions.AuthenticationError(f"{_name_of(pool)} says: {error}") from error
    except exceptions.TimeoutError as error:
        if not issubclass(pool.connection_class, redis.SSLConnection):
            raise
        # A server without TLS never answers the handshake.
        advice = "If it has no TLS, its URL must start with redis, not rediss"
        raise exceptions.TimeoutError(f"{_name_of(pool)} does not answer. {advice}") from error


def _name_of(pool: Any) -> str:
    options = pool.connection_kwargs
    place = f"{options['host']}:{options.get('port', 6379)}" if "host" in options else None
    return f"Redis at {place or options.get('path') or 'the address that Sentinel gave'}"


def exchange(pool: Any, connection: Any, packed: bytes) -> Any:
    """The reply to one command. The connection then goes back to its pool."""
    try:
        gives_up_at = None
        while True:
            try:
                connection.send_packed_command([packed])
                return connection.read_response()
            except exceptions.ResponseError as error:
                if _is_from_a_replica(error):
                    raise exceptions.ConnectionError("this Redis is not the master") from error
                # Redis did not run it, because another client's script is running long.
                gives_up_at = gives_up_at or time.monotonic() + (connection.socket_timeout or 0)
                if not str(error).startswith("BUSY ") or time.monotonic() > gives_up_at:
                    raise
            time.sleep(_BUSY_PAUSE_S)
    except exceptions.ResponseError:
        raise
    except BaseException:
        connection.disconnect()
        raise
    finally:
        pool.release(connection)


def _is_from_a_replica(error: Exception) -> bool:
    text = str(error)
    return "read only replica" in text or "READONLY" in text or "UNBLOCKED" in text


def is_from_a_cluster(error: Exception) -> bool:
    """Whether a node of a Cluster has refused what is meant for a single Redis."""
    return isinstance(error, exceptions.MovedError) or any(
        words in str(error) for words in ("hash to the same slot", "in cluster mode", "MOVED ")
    )


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, exceptions.ResponseError) and "'maxmemory'" in str(error)
