"""Connections to Redis: one command at a time, safe across threads and forks.

redis-py's client costs more per command than most of the scripts do, so this uses its
connections directly.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Protocol

from redis import exceptions

from fairqueue._broker.names import Keys

Argument = bytes | str | int | float
# Redis cannot be reached, as against having answered with an error.
UNREACHABLE = (exceptions.ConnectionError, exceptions.TimeoutError, OSError)


class Server(Protocol):
    """Where the broker is. It is asked as late as possible, since Celery is configured late."""

    def keys(self) -> Keys: ...

    def new_connection(self) -> Any:
        """A redis-py connection that need not be open yet."""

    def failed(self) -> None:
        """Called when a fresh connection fails, to move on in a failover list."""


def _pack(words: Sequence[Argument]) -> bytes:
    encoded = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"*%d\r\n%b" % (len(words), b"".join([b"$%d\r\n%b\r\n" % (len(w), w) for w in encoded]))


class Client:
    def __init__(self, server: Server, timeout_s: float | None = None) -> None:
        self.server = server
        self._timeout_s = timeout_s
        self._idle: list[Any] = []
        self._pid = os.getpid()

    def command(self, *words: Argument, repeatable: bool = True) -> Any:
        """The reply. A connection that went stale while idle is replaced, if that is safe."""
        if self._pid != os.getpid():
            self._idle, self._pid = [], os.getpid()
        packed = _pack(words)
        try:
            connection = self._idle.pop()
        except IndexError:
            pass
        else:
            try:
                return self._exchange(connection, packed)
            except exceptions.ConnectionError:
                self.close()
                if not repeatable:
                    raise
        try:
            return self._exchange(self._connect(), packed)
        except UNREACHABLE:
            self.server.failed()
            raise

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.disconnect()

    def _connect(self) -> Any:
        connection = self.server.new_connection()
        if self._timeout_s:
            connection.socket_timeout = connection.socket_connect_timeout = self._timeout_s
        connection.connect()  # With Sentinel, only this looks for the master.
        return connection

    def _exchange(self, connection: Any, packed: bytes) -> Any:
        try:
            connection.send_packed_command([packed], check_health=False)
            reply = connection.read_response()
        except exceptions.ResponseError as error:
            text = str(error)
            if "read only replica" in text or "READONLY" in text or "UNBLOCKED" in text:
                connection.disconnect()
                raise exceptions.ConnectionError("this Redis is no longer the master") from error
            self._idle.append(connection)
            raise
        except BaseException:
            connection.disconnect()
            raise
        self._idle.append(connection)
        return reply


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, exceptions.ResponseError) and "'maxmemory'" in str(error)
