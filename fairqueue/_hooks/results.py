"""Hooks in Celery's result backends."""

from __future__ import annotations

import contextlib
from typing import Any

from celery.backends.base import Backend
from celery.backends.redis import RedisBackend, ResultConsumer

from fairqueue._hooks.hook import Hook, Wrap, replace_method

_BACKEND, _CONSUMER = "celery.backends.base:Backend", "celery.backends.redis:ResultConsumer"
HOOKS = [
    Hook(_BACKEND, "on_chord_part_return", "A chord's body is started work, and has its tenant."),
    Hook(_BACKEND, "_call_task_errbacks", "So is an errback. Expired tasks call theirs too."),
    Hook(_CONSUMER, "consume_from", "A group subscribes to its results only once it is complete."),
    Hook(_CONSUMER, "cancel_for", "As for `consume_from`."),
    Hook(_CONSUMER, "_pubsub", "A group subscribes to all of its results with one command."),
    Hook(_CONSUMER, "start", "On a frozen Redis it would hold `.delay()` for two minutes."),
    Hook(_CONSUMER, "_reconnect_pubsub", "On a dead Redis it would hold `.delay()` for 20 s."),
    Hook(
        "celery.backends.redis:RedisBackend",
        "on_task_call",
        "The thread that publishes for `adelay` must not subscribe to the result.",
    ),
]


def wrap_chord_part_return(backend: Any, wrap: Wrap) -> None:
    """`wrap` is given a method of (backend, request, state, result)."""
    replace_method(type(backend), "on_chord_part_return", wrap)


def wrap_errbacks(wrap: Wrap) -> None:
    """`wrap` is given a method of (backend, request, exception, traceback)."""
    replace_method(Backend, "_call_task_errbacks", wrap)


def call_errbacks(backend: Any, request: Any, error: Exception) -> None:
    backend._call_task_errbacks(request, error, None)


def wrap_subscriptions(*, subscribe: Wrap, unsubscribe: Wrap) -> None:
    """Each is given a method of (consumer, task id)."""
    replace_method(ResultConsumer, "consume_from", subscribe)
    replace_method(ResultConsumer, "cancel_for", unsubscribe)


def wrap_subscribing_at_publish(wrap: Wrap) -> None:
    replace_method(RedisBackend, "on_task_call", wrap)


def wrap_connecting(wrap: Wrap) -> None:
    """`wrap` is given each method in which the Redis backend connects to wait for results."""
    replace_method(ResultConsumer, "start", wrap)
    replace_method(ResultConsumer, "_reconnect_pubsub", wrap)


def tell_pubsub(consumer: Any, command: str, keys: list[bytes]) -> None:
    """Sends "subscribe" or "unsubscribe" for many results at once, as the Redis backend would."""
    if keys and consumer._pubsub:
        # Celery has had this lock since 5.7.
        with getattr(consumer, "_locked", contextlib.nullcontext)(), consumer.reconnect_on_error():
            for start in range(0, len(keys), 1000):
                getattr(consumer._pubsub, command)(*keys[start : start + 1000])
