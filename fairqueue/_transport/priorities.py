"""Between Celery's priorities and the store's, which are single digits. The lowest runs first."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from kombu.transport.redis import PRIORITY_STEPS

_LAST = 9


def digit_of(step: int, steps: Sequence[int]) -> int:
    """The step itself if every step is a digit, and else its place among the steps."""
    return step if max(steps) <= _LAST else min(_LAST, list(steps).index(step))


def step_of(digit: int, steps: Sequence[int]) -> int:
    return digit if max(steps) <= _LAST else steps[min(digit, len(steps) - 1)]


class BrokerPriorities:
    """With a store, they mean what they do on the app's broker. Only on Redis is 0 the first."""

    def __init__(self, app: Any) -> None:
        self._app = app

    @cached_property
    def _redis_steps(self) -> Sequence[int] | None:
        conf = self._app.conf
        url = conf.broker_write_url or ""
        first = conf.broker_transport or (url if isinstance(url, str) else url[0])
        if not str(first).startswith(("redis", "sentinel")):
            return None
        return list(conf.broker_transport_options.get("priority_steps", PRIORITY_STEPS))

    def digit_of(self, message: dict[str, Any]) -> int:
        try:
            priority = max(0, int(message["properties"].get("priority") or 0))
        except (TypeError, ValueError, OverflowError):
            priority = 0
        if steps := self._redis_steps:
            return digit_of(steps[bisect(steps, min(priority, _LAST)) - 1], steps)
        most = max(_LAST, self._app.conf.task_queue_max_priority or 0)
        # Rounded up, so that any priority passes none.
        return _LAST + -min(priority, most) * _LAST // most
