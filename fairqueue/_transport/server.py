"""The Redis that an app's broker settings point to, reached as kombu itself would reach it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from fairqueue import _private
from fairqueue._broker.names import Keys


class KombuServer:
    """TLS, sockets, Sentinel, credentials and `global_keyprefix` all come from kombu's channel."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect

    @cached_property
    def connection(self) -> Any:
        return self._connect()

    @cached_property
    def channel(self) -> Any:
        return _private.unopened_channel(self.connection)

    @cached_property
    def _keys(self) -> Keys:
        return Keys(self.channel.global_keyprefix)

    def keys(self) -> Keys:
        return self._keys

    def new_connection(self) -> Any:
        pool = self.channel.pool
        return pool.connection_class(**pool.connection_kwargs)

    def failed(self) -> None:
        if len(self.connection.alt) > 1 and self.connection.transport_cls != "sentinel":
            self.connection.maybe_switch_next()
            self.__dict__.pop("channel", None)

    def stock_list(self, queue: str, priority: int) -> str:
        return self._keys.global_prefix + _private.stock_list(self.channel, queue, priority)

    def stock_lists(self, queue: str) -> list[str]:
        return [self.stock_list(queue, step) for step in self.channel.priority_steps]

    def describe(self) -> str:
        """The broker's URL, with no password."""
        return str(self.connection.as_uri())
