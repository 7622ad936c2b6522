"""Which queues a task is routed to, by the app's own bindings. The broker is not asked."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from kombu.transport.virtual.exchange import DirectExchange, TopicExchange

from fairqueue._policy.model import Policy

_KINDS = {"direct": DirectExchange(None), "topic": TopicExchange(None)}
# With quorum queues, Celery sends a countdown here, with 28 binary digits before the routing key.
_DELAYING_EXCHANGE, _DELAY_DIGITS = "celery_delayed_27", 28


def is_task_queue(queue: Any) -> bool:
    """A broadcast's queue is one worker's own, and so is an exclusive one."""
    return not (queue.exclusive or (queue.exchange and queue.exchange.type == "fanout"))


def is_fair(queue: Any, policy: Policy) -> bool:
    return is_task_queue(queue) and policy._queue(queue.name).enabled


def _bindings(queues: Iterable[Any]) -> Iterator[tuple[Any, Any, str]]:
    for queue in queues:
        for bound in (queue, *getattr(queue, "bindings", ())):
            if getattr(bound, "exchange", None):
                yield queue, bound.exchange, bound.routing_key or ""


def _matches(exchange: Any, binding_key: str, routing_key: str) -> bool:
    if not (kind := _KINDS.get(exchange.type or "direct")):
        return False
    table = [kind.prepare_bind("queue", exchange.name, binding_key, None)]
    return bool(kind.lookup(table, exchange.name, routing_key, None))


def routed_queues(queues: Iterable[Any], exchange: str, routing_key: str) -> list[Any]:
    """Those that a named exchange gives the task to. Empty if only the broker can tell."""
    found = {
        queue.name: queue
        for queue, bound_to, key in _bindings(queues)
        if bound_to.name == exchange and _matches(bound_to, key, routing_key)
    }
    return [found[name] for name in sorted(found)]


def without_delay(queues: Iterable[Any], exchange: str, routing_key: str) -> tuple[str, str]:
    """The route that a task would take with no countdown, since the store keeps the time itself."""
    if exchange == _DELAYING_EXCHANGE:
        own_key = routing_key.split(".", _DELAY_DIGITS)[-1]
        names = {
            bound_to.name
            for _, bound_to, key in _bindings(queues)
            if bound_to.type == "topic" and _matches(bound_to, key, own_key)
        }
        if len(names) == 1:
            return names.pop(), own_key
    return exchange, routing_key
