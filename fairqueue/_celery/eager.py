"""Tasks that run in place: with `task_always_eager`, or by `task.apply()`."""

from __future__ import annotations

from typing import Any

from celery import states
from celery.result import EagerResult

from fairqueue._errors import Pushback
from fairqueue._hooks.canvas import wrap_apply
from fairqueue._hooks.hook import Method


def _failing_on_pushback(apply: Method) -> Method:
    """Celery takes `Pushback` for `Ignore`, and no worker is there to put the task back."""

    def wrapper(task: Any, *arguments: Any, **options: Any) -> Any:
        result = apply(task, *arguments, **options)
        if result.state != states.IGNORED or not isinstance(result.result, Pushback):
            return result
        throws = options.get("throw")
        if task.app.conf.task_eager_propagates if throws is None else throws:
            raise result.result
        return EagerResult(result.id, result.result, states.FAILURE, result.traceback)

    return wrapper


def hook_eager_runs() -> None:
    wrap_apply(_failing_on_pushback)
