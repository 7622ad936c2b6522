"""Tasks that run in place: with `task_always_eager`, or by `task.apply()`."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from celery import states
from celery.result import EagerResult

from fairqueue._errors import Pushback
from fairqueue._hooks.canvas import wrap_apply
from fairqueue._hooks.hook import Method

_options: ContextVar[Mapping[str, Any] | None] = ContextVar("fairqueue_applied", default=None)


def options_of(request: Any) -> Mapping[str, Any]:
    """The keywords of the call, if this is the innermost task and it runs in place."""
    return (_options.get() if request.is_eager else None) or {}


def _failing_on_pushback(apply: Method) -> Method:
    """Celery takes `Pushback` for `Ignore`, and no worker is there to put the task back."""

    def wrapper(task: Any, *arguments: Any, **options: Any) -> Any:
        token = _options.set(options)
        try:
            result = apply(task, *arguments, **options)
        finally:
            _options.reset(token)
        if result.state != states.IGNORED or not isinstance(result.result, Pushback):
            return result
        throws = options.get("throw")
        if task.app.conf.task_eager_propagates if throws is None else throws:
            raise result.result
        return EagerResult(result.id, result.result, states.FAILURE, result.traceback)

    return wrapper


def hook_eager_runs() -> None:
    wrap_apply(_failing_on_pushback)
