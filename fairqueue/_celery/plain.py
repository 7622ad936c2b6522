"""A short cut through Celery's `send_task`, for a plain call that nothing else is watching.

Most of a publish is Celery passing its many options from layer to layer. This makes the same
message from the few that a plain call has; a test holds the two to each other.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

from celery import Celery, signals
from celery.app.amqp import AMQP

_SCALARS = (int, float, bool, type(None))
_IN_MESSAGE = frozenset({"group_id", "group_index", "root_id", "reply_to", "ignore_result"})
_PLAIN = _IN_MESSAGE | {
    "task_id", "task_type", "result_cls", "add_to_parent", "producer",
    "queue", "priority", "serializer",
}  # fmt: skip
_WATCHED = (signals.before_task_publish, signals.after_task_publish, signals.task_sent)


def plain_repr(values: Any, most: int) -> str | None:
    """What Celery's `saferepr` gives, many times sooner, if that is just `repr`."""
    if type(values) not in (tuple, list, dict) or len(values) > 20:
        return None
    for value in (*values, *values.values()) if type(values) is dict else values:
        if type(value) not in _SCALARS and not (type(value) is str and len(value) < 200):
            return None
    text = repr(values)
    return text if len(text) < most and "\\" not in text and '"' not in text else None


def _is_celerys_own(method: Any) -> bool:
    return bool(getattr(method, "__module__", "") == Celery.__module__) and not hasattr(
        method, "__wrapped__"
    )


class ShortCut:
    def __init__(self, app: Any) -> None:
        self._app = app

    @cached_property
    def _fixed(self) -> dict[str, Any]:
        """The settings that Celery too reads only once."""
        conf = self._app.conf
        return {
            "serializer": conf.task_serializer,
            "compression": conf.task_compression,
            "delivery_mode": conf.task_default_delivery_mode,
            "retry": conf.task_publish_retry,
            "retry_policy": conf.task_publish_retry_policy,
        }

    def send(self, stock: Any, name: str, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
        """The task's result, or None if the call is not plain and nothing was done."""
        app, amqp = self._app, self._app.amqp
        given = {key: value for key, value in options.items() if value is not None}
        if not (
            given.keys() <= _PLAIN
            and "task_type" in given
            and type(amqp) is AMQP
            and _is_celerys_own(stock)
            and not any(signal.receivers for signal in _WATCHED)
            and not app.current_worker_task
            and not app.conf["task_send_sent_event"]
        ):
            return None
        task_id, task, producer = (
            given.pop("task_id"),
            given.pop("task_type"),
            given.pop("producer"),
        )
        result_class = given.pop("result_cls", None) or app.AsyncResult
        given.pop("add_to_parent", None)
        in_message = {key: given.pop(key) for key in _IN_MESSAGE.intersection(given)}
        route = amqp.router.route(given, name, args, kwargs, task)
        queue = route.pop("queue")
        if not route.keys() <= _PLAIN or queue.exchange.type != "direct":
            return None
        in_message.setdefault("reply_to", app.thread_oid)
        headers, properties, body, _ = amqp.create_task_message(
            task_id,
            name,
            args,
            kwargs,
            argsrepr=plain_repr(args or (), amqp.argsrepr_maxsize),
            kwargsrepr=plain_repr(kwargs or {}, amqp.kwargsrepr_maxsize),
            **in_message,
        )
        ignored = in_message.get("ignore_result")
        if not ignored:
            app.backend.on_task_call(producer, task_id)
        sending = self._fixed | route | properties
        sending.update(exchange="", routing_key=queue.name, headers=headers, declare=[queue])
        sending["delivery_mode"] = queue.exchange.delivery_mode or sending["delivery_mode"]
        producer.publish_task(body, sending)
        result = result_class(task_id)
        result.ignored = ignored
        return result
