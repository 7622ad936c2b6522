"""Keeps the result backend out of the way of a publish, and clean after a refusal."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from kombu.exceptions import OperationalError

from fairqueue._hooks import results as hooks
from fairqueue._hooks.hook import Method, Wrap
from fairqueue._transport.connections import Connections

_publishing: ContextVar[BrokerFirst | None] = ContextVar("publishing", default=None)
_pending: ContextVar[Sequence[PendingResults]] = ContextVar("pending_results", default=())


class BrokerFirst:
    """Inside, the Redis backend connects only after the broker has answered.

    Celery subscribes to a result before it publishes, and waits for the backend far longer than
    for the broker. They are often one server.
    """

    def __init__(self, connections: Connections, producer: Any, options: dict[str, Any]) -> None:
        self._connections, self._producer, self._options = connections, producer, options

    def ping(self) -> None:
        self._connections.with_retries(lambda broker: broker.ping(), self._producer, self._options)

    def __enter__(self) -> None:
        self._token = _publishing.set(self)

    def __exit__(self, *_: object) -> None:
        _publishing.reset(self._token)


@contextlib.contextmanager
def deferring_to(pending: Sequence[PendingResults]) -> Iterator[None]:
    token = _pending.set(pending)
    try:
        yield
    finally:
        _pending.reset(token)


def _after_a_ping(connect: Method) -> Method:
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if publishing := _publishing.get():
            publishing.ping()
        return connect(*arguments, **options)

    return wrapper


def _deferring(wanted: bool) -> Wrap:
    def wrap(method: Method) -> Method:
        def wrapper(consumer: Any, task_id: str) -> None:
            if not any(results.defer(consumer, task_id, wanted) for results in _pending.get()):
                method(consumer, task_id)

        return wrapper

    return wrap


def hook_results() -> None:
    hooks.wrap_connecting(_after_a_ping)
    hooks.wrap_subscriptions(subscribe=_deferring(True), unsubscribe=_deferring(False))


def unsubscribe(backend: Any, task_id: str, error: Exception | None = None) -> None:
    consumer = getattr(backend, "result_consumer", None)
    if isinstance(error, OperationalError) and hasattr(consumer, "subscribed_to"):
        # Telling the server would only wait for it again.
        consumer.subscribed_to.discard(backend.get_key_for_task(task_id))  # type: ignore[union-attr]
    elif consumer:
        consumer.cancel_for(task_id)


class PendingResults:
    """The results of tasks that are withheld and not yet admitted.

    The Redis backend would subscribe to each, unsubscribe and subscribe again, with a command
    every time. Here that is only noted, and done for all at the end.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._consumer: Any = getattr(self._backend, "result_consumer", None)
        self._wanted: dict[str, bool] = {}
        self._subscribed: list[bytes] = []
        self._chords: set[str] = set()

    def add(self, task_id: str, options: dict[str, Any]) -> None:
        if options.get("chord") and options.get("group_id"):
            self._chords.add(options["group_id"])
        # A group waits on its members' results whether or not they are ignored.
        if options.get("group_id") or not options.get("ignore_result"):
            self._wanted[task_id] = False

    def defer(self, consumer: Any, task_id: str, wanted: bool) -> bool:
        is_ours = consumer is self._consumer and task_id in self._wanted
        if is_ours:
            self._wanted[task_id] = wanted
        return is_ours

    @property
    def wants_any(self) -> bool:
        return any(self._wanted.values())

    def subscribe(self) -> None:
        ids = [task_id for task_id, wanted in self._wanted.items() if wanted]
        self._subscribed = [self._backend.get_key_for_task(task_id) for task_id in ids]
        self._consumer.consume_from(ids[0])  # This opens the connection.
        self._consumer.subscribed_to.update(self._subscribed)
        hooks.tell_pubsub(self._consumer, "subscribe", self._subscribed[1:])

    def forget(self) -> None:
        if self._subscribed:
            self._consumer.subscribed_to.difference_update(self._subscribed)

    def undo(self) -> None:
        """After a refusal."""
        backend = self._backend
        if subscribed := getattr(self._consumer, "subscribed_to", None):
            # A chord subscribes to its members before they are withheld, so ours may not be all.
            keys = map(backend.get_key_for_task, self._wanted)
            self._subscribed = [key for key in keys if key in subscribed]
        self.forget()
        hooks.tell_pubsub(self._consumer, "unsubscribe", self._subscribed)
        for group_id in self._chords:
            with contextlib.suppress(NotImplementedError, AttributeError):
                backend.delete_group(group_id)
                backend.delete(backend.get_key_for_group(group_id, ".s"))
                backend.delete(backend.get_key_for_chord(group_id))
