"""Keeps the result backend out of the way of a publish, and clean after a refusal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from celery.backends.redis import ResultConsumer
from kombu.exceptions import OperationalError

from fairqueue import _private
from fairqueue._transport.outbox import Outbox

# The outbox that is publishing in this thread.
publishing: ContextVar[Outbox | None] = ContextVar("fairqueue_publishing", default=None)
gathered: ContextVar[Sequence[PendingResults]] = ContextVar("fairqueue_gathered", default=())


def _failing_fast(reconnect: Callable[[Any], None]) -> Callable[[Any], None]:
    """Celery subscribes to a result before it publishes, and retries that for many seconds."""

    def wrapper(consumer: Any) -> None:
        if outbox := publishing.get():
            outbox.with_retries(lambda: outbox.broker.client.command("PING"))
        reconnect(consumer)

    return wrapper


def _deferring(wanted: bool) -> Callable[[Any], Any]:
    def wrap(method: Callable[[Any, str], None]) -> Callable[[Any, str], None]:
        def wrapper(consumer: Any, task_id: str) -> None:
            if not any(results.defer(consumer, task_id, wanted) for results in gathered.get()):
                method(consumer, task_id)

        return wrapper

    return wrap


def hook_results() -> None:
    _private.wrap_result_reconnect(_failing_fast)
    _private.replace_method(ResultConsumer, "consume_from", _deferring(True))
    _private.replace_method(ResultConsumer, "cancel_for", _deferring(False))


def unsubscribe(backend: Any, task_id: str, error: Exception) -> None:
    consumer = getattr(backend, "result_consumer", None)
    if isinstance(error, OperationalError) and hasattr(consumer, "subscribed_to"):
        # Telling the server would only wait for it again.
        consumer.subscribed_to.discard(backend.get_key_for_task(task_id))  # type: ignore[union-attr]
    elif consumer:
        consumer.cancel_for(task_id)


class PendingResults:
    """The results of tasks that are gathered and not yet admitted.

    The Redis backend would subscribe to each, unsubscribe and subscribe again, with a command
    every time. Here that is only noted, and done for all at the end.
    """

    def __init__(self, outbox: Outbox) -> None:
        self._outbox, self._backend = outbox, outbox.app.backend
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

    def subscribe(self) -> None:
        ids = [task_id for task_id, wanted in self._wanted.items() if wanted]
        if not ids:
            return
        self._subscribed = [self._backend.get_key_for_task(task_id) for task_id in ids]
        token = publishing.set(self._outbox)
        try:
            self._consumer.consume_from(ids[0])  # This opens the connection.
            self._consumer.subscribed_to.update(self._subscribed)
            _private.tell_pubsub(self._consumer, "subscribe", self._subscribed[1:])
        finally:
            publishing.reset(token)

    def forget(self) -> None:
        if self._subscribed:
            self._consumer.subscribed_to.difference_update(self._subscribed)

    def undo(self) -> None:
        """After a refusal."""
        self.forget()
        _private.tell_pubsub(self._consumer, "unsubscribe", self._subscribed)
        backend = self._backend
        for group_id in self._chords:
            with contextlib.suppress(NotImplementedError, AttributeError):
                backend.delete_group(group_id)
                backend.delete(backend.get_key_for_group(group_id, ".s"))
                backend.delete(backend.get_key_for_chord(group_id))
