"""A kombu channel's own redis-py pool, made cheap enough to use for every publish."""

from __future__ import annotations

import os
import time
from typing import Any

_KEEP_S = 1.0


class ChannelPool:
    """Keeps one connection checked out for up to a second.

    redis-py polls the socket at each checkout, which costs a tenth of a publish. It also renews
    credentials and follows maintenance notices then, so the connection does go back now and then.
    """

    def __init__(self, channel: Any) -> None:
        self._channel = channel
        # A list, since greenlets may share a channel and `pop` is one step.
        self._kept: list[Any] = []
        self._kept_until = 0.0

    def get_connection(self, *arguments: Any) -> Any:
        try:
            connection = self._kept.pop()
        except IndexError:
            pass
        else:
            if time.monotonic() < self._kept_until and connection.pid == os.getpid():
                return connection
            self._channel.pool.release(connection)
        self._kept_until = time.monotonic() + _KEEP_S
        return self._channel.pool.get_connection(*arguments)

    def release(self, connection: Any) -> None:
        if self._kept:
            self._channel.pool.release(connection)
        else:
            self._kept.append(connection)

    def give_back(self) -> None:
        kept, self._kept = self._kept, []
        for connection in kept:
            self._channel.pool.release(connection)

    def disconnect(self, *, inuse_connections: bool) -> None:
        self.give_back()
        self._channel.pool.disconnect(inuse_connections=inuse_connections)
