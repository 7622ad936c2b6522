"""Every use of a private Celery, kombu or billiard name. `tests/test_private.py` pins each one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import kombu.transport
from celery import _state
from celery.backends.base import Backend
from celery.backends.redis import ResultConsumer
from celery.canvas import _chain

# `chain(...)` and `a | b` both make one of these.
Chain = _chain


def replace_method(owner: type, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replaces a method, once, with `wrap(the original)`."""
    original = getattr(owner, name)
    if not getattr(original, "wrapped_by_fairqueue", False):
        replacement = functools.wraps(original)(wrap(original))
        replacement.wrapped_by_fairqueue = True  # type: ignore[attr-defined]
        setattr(owner, name, replacement)


# kombu


def alias_transports(paths: dict[str, str]) -> None:
    kombu.transport.TRANSPORT_ALIASES.update(paths)
    kombu.transport._transport_cache.clear()


def unopened_channel(connection: Any) -> Any:
    """A channel that has read the connection's settings, and has not touched Redis."""
    transport = connection.transport
    quiet = {"client": SimpleNamespace(ping=lambda: None)}
    return type("Unopened", (transport.Channel,), quiet)(transport)


def stock_list(channel: Any, queue: str, priority: int) -> str:
    return str(channel._q_for_pri(queue, priority))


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
        return sorted(self._lookup(exchange, routing_key))

    def priority_step(self: Any, message: dict[str, Any]) -> int:
        return int(self.priority(self._get_message_priority(message, reverse=False)))

    def _stock_lists(self: Any, queue: str) -> list[str]:
        return [self._q_for_pri(queue, step) for step in self.priority_steps]

    def _size(self, queue: str) -> int:
        attempt = functools.partial(super()._size, queue)  # type: ignore[misc]
        lengths = (("LLEN", key) for key in self._stock_lists(queue))
        return int(self.despite_full(attempt, *lengths)) + self.fair_size(queue)

    def _has_queue(self, queue: str, **options: Any) -> bool:
        return super()._has_queue(queue, **options) or self.fair_size(queue) > 0  # type: ignore[misc]

    def _purge(self, queue: str) -> int:
        attempt = functools.partial(super()._purge, queue)  # type: ignore[misc]
        commands = ((verb, key) for key in self._stock_lists(queue) for verb in ("LLEN", "DEL"))
        return int(self.despite_full(attempt, *commands)) + self.fair_purge(queue)

    def _queue_bind(self: Any, exchange: str, key: str, pattern: str, queue: str) -> None:
        attempt = functools.partial(super()._queue_bind, exchange, key, pattern, queue)  # type: ignore[misc]
        binding = self.sep.join([key or "", pattern or "", queue or ""])
        self.despite_full(attempt, ("SADD", self.keyprefix_queue % exchange, binding))

    def _delete(self, queue: str, *arguments: Any, **options: Any) -> None:
        attempt = functools.partial(super()._delete, queue, *arguments, **options)  # type: ignore[misc]
        self.despite_full(attempt, *(("DEL", key) for key in self._stock_lists(queue)))
        self.fair_purge(queue)


# The app


def settings_so_far(app: Any) -> Any:
    """The settings that are known, without making Celery load its configuration."""
    return app.conf if app.configured else app._preconf


def forget_pools(app: Any) -> None:
    app._pool = None
    app.amqp._producer_pool = None


def running_requests() -> Iterator[tuple[Any, Any]]:
    """Each task that this thread is inside, with its request, innermost first."""
    for task in reversed(_state._task_stack.stack):
        if not task.request.called_directly:
            yield task, task.request


def wrap_errbacks(wrap: Callable[[Any], Any]) -> None:
    """`wrap` is given a method of (backend, request, exception, traceback)."""
    replace_method(Backend, "_call_task_errbacks", wrap)


def wrap_result_reconnect(wrap: Callable[[Any], Any]) -> None:
    """`wrap` is given the method that the Redis backend retries while its server is down."""
    replace_method(ResultConsumer, "_reconnect_pubsub", wrap)


def tell_pubsub(consumer: Any, command: str, keys: list[bytes]) -> None:
    """Sends "subscribe" or "unsubscribe" for many results at once, as the Redis backend would."""
    if keys and consumer._pubsub:
        with getattr(consumer, "_locked", contextlib.nullcontext)(), consumer.reconnect_on_error():
            for start in range(0, len(keys), 1000):
                getattr(consumer._pubsub, command)(*keys[start : start + 1000])


def call_errbacks(backend: Any, request: Any, error: Exception) -> None:
    backend._call_task_errbacks(request, error, None)


# Pools


def pool_size(pool: Any) -> int:
    """Before Celery 5.7, a green pool's `num_processes` is how many greenlets are running."""
    return int(pool._pool.size if pool.is_green else pool.num_processes)


@contextlib.contextmanager
def jobs_kept_through_flush(pool: Any, jobs: Iterable[Any]) -> Iterator[list[Any]]:
    """Keeps the jobs that a child has been sent, and gives a list of the others.

    Celery flushes the pool when it loses its connection or stops. That forgets jobs which a child
    is running or is about to, and then nothing would ever say that they ended.
    """
    inner, jobs = pool._pool, list(jobs)
    sent = [job for job in jobs if job._accepted or job._write_to is not None]
    unsent = [job for job in jobs if job not in sent]
    yield unsent
    for job in unsent:
        inner._cache.pop(job._job, None)
    for job in sent:
        if not job.ready():
            inner._cache[job._job] = job
            if job._write_to is not None and job._write_to._is_alive():
                inner._busy_workers.add(job._write_to.inqW_fd)
