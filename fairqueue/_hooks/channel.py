"""Hooks in kombu's Redis transport."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import kombu.transport

from fairqueue._hooks.hook import Hook

_CHANNEL = "kombu.transport.redis:Channel"
HOOKS = [
    Hook("kombu.transport", "TRANSPORT_ALIASES", "Makes a redis:// URL lead to our channel."),
    Hook("kombu.transport", "_transport_cache", "It may hold the stock transport already."),
    Hook(_CHANNEL, "client", "Hidden to read the connection's settings without touching Redis."),
    Hook(_CHANNEL, "_size", "A queue's size counts its fair tasks."),
    Hook(_CHANNEL, "_has_queue", "A queue with only fair tasks exists."),
    Hook(_CHANNEL, "_purge", "`celery purge` removes fair tasks."),
    Hook(_CHANNEL, "_delete", "Deleting a queue removes its fair tasks."),
    Hook(_CHANNEL, "_queue_bind", "A worker must start on a full Redis, in order to drain it."),
    Hook(_CHANNEL, "_lookup", "The queues that an exchange routes a task to."),
    Hook(_CHANNEL, "_get_message_priority", "A message's priority, as kombu bounds it."),
    Hook(_CHANNEL, "_q_for_pri", "The names of the stock lists, to take their tasks in."),
    Hook(_CHANNEL, "_active_queues", "The queues that a worker consumes at this moment."),
    Hook(_CHANNEL, "_update_queue_cycle", "kombu reads a queue again once it is switched off."),
]


def alias_transports(paths: dict[str, str]) -> None:
    kombu.transport.TRANSPORT_ALIASES.update(paths)
    kombu.transport._transport_cache.clear()


def unopened_channel(connection: Any) -> Any:
    """A channel that has read the connection's settings, and has not touched Redis."""
    transport = connection.transport
    quiet = {"client": SimpleNamespace(ping=lambda: None)}
    return type("Unopened", (transport.Channel,), quiet)(transport)


def stock_list(channel: Any, queue: str, step: int) -> str:
    return str(channel._q_for_pri(queue, step))


class ChannelHooks:
    """Goes before kombu's Redis channel, and gives its private extension points public names."""

    def fair_size(self, queue: str) -> int:
        raise NotImplementedError

    def fair_purge(self, queue: str) -> int:
        raise NotImplementedError

    def despite_full(self, attempt: Callable[[], Any], *commands: tuple[str, ...]) -> Any:
        """`attempt()`, or on a full Redis these commands, giving the sum of their LLEN replies."""
        raise NotImplementedError

    def consumed_queues(self: Any) -> list[str]:
        return [name for name in self._active_queues if name not in self.active_fanout_queues]

    def stock_queues_changed(self: Any) -> None:
        self._update_queue_cycle()

    def routed_queues(self: Any, exchange: str, routing_key: str) -> list[str] | None:
        """Where a message would go, or None if it is a broadcast."""
        if exchange and self.typeof(exchange).type == "fanout":
            return None
        return sorted(filter(None, self._lookup(exchange, routing_key)))

    def priority_step(self: Any, message: dict[str, Any]) -> int:
        return int(self.priority(self._get_message_priority(message, reverse=False)))

    def stock_lists(self: Any, queue: str) -> list[str]:
        return [stock_list(self, queue, step) for step in self.priority_steps]

    def _size(self, queue: str) -> int:
        attempt = functools.partial(super()._size, queue)  # type: ignore[misc]
        lengths = (("LLEN", key) for key in self.stock_lists(queue))
        return int(self.despite_full(attempt, *lengths)) + self.fair_size(queue)

    def _has_queue(self, queue: str, **options: Any) -> bool:
        return super()._has_queue(queue, **options) or self.fair_size(queue) > 0  # type: ignore[misc]

    def _purge(self, queue: str) -> int:
        attempt = functools.partial(super()._purge, queue)  # type: ignore[misc]
        commands = ((verb, key) for key in self.stock_lists(queue) for verb in ("LLEN", "DEL"))
        return int(self.despite_full(attempt, *commands)) + self.fair_purge(queue)

    def _queue_bind(self: Any, exchange: str, key: str, pattern: str, queue: str) -> None:
        attempt = functools.partial(super()._queue_bind, exchange, key, pattern, queue)  # type: ignore[misc]
        binding = self.sep.join([key or "", pattern or "", queue or ""])
        self.despite_full(attempt, ("SADD", self.keyprefix_queue % exchange, binding))

    def _delete(self, queue: str, *arguments: Any, **options: Any) -> None:
        attempt = functools.partial(super()._delete, queue, *arguments, **options)  # type: ignore[misc]
        self.despite_full(attempt, *(("DEL", key) for key in self.stock_lists(queue)))
        self.fair_purge(queue)
