"""Hooks in one Celery app."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from celery import _state

from fairqueue._hooks.hook import Hook, Method, Wrap

_APP, _AMQP = "celery.app.base:Celery", "celery.app.amqp:AMQP"
HOOKS = [
    Hook(_APP, "send_task", "Every task passes here, and a signal's receiver cannot refuse one."),
    Hook(_APP, "_preconf", "Reading `app.conf` would load the settings before Django is ready."),
    Hook(_APP, "_pool", "A pool that was made before FairQueue leads to the stock lists."),
    Hook(_AMQP, "_producer_pool", "As for `_pool`."),
    Hook(_AMQP, "Connection", "Marks the app's connections, whenever their settings are loaded."),
    Hook("celery._state", "_task_stack", "`current_task` hides the task around an `apply()`."),
    Hook(
        "celery.app.base",
        "pydantic_wrapper",
        "Only its closure knows how a task's arguments become models.",
    ),
]


def replace_send_task(app: Any, replacement: Method) -> Callable[[], Method]:
    """Returns a function that gives Celery's own `send_task`, as it is at that moment."""
    earlier = vars(app).get("send_task")
    app.send_task = replacement
    # Tracing libraries patch the class, maybe later.
    return lambda: earlier or type(app).send_task.__get__(app)


def wrap_connection(app: Any, wrap: Wrap) -> Method:
    """Wraps what makes the app's broker connections, and returns the original."""
    original: Method = app.amqp.Connection
    app.amqp.Connection = wrap(original)
    app._pool = None
    app.amqp._producer_pool = None
    return original


def settings_so_far(app: Any) -> Any:
    """The settings that are known, without making Celery load its configuration."""
    return app.conf if app.configured else app._preconf


def running_requests() -> Iterator[tuple[Any, Any]]:
    """Each task that this thread is inside, with its request, innermost first."""
    for task in reversed(_state._task_stack.stack):
        if not task.request.called_directly:
            yield task, task.request


def model_converter(task: Any) -> Method | None:
    """For a task with `pydantic=True`, a function from a call's arguments to what the task gets.

    It returns them as (args, kwargs). It is Celery's own wrapper, around a function that runs
    nothing.
    """
    run = inspect.getattr_static(type(task), "__wrapped__", None)
    is_bound = not isinstance(run, staticmethod)
    wrapper: Any = getattr(run, "__func__", run)
    code = getattr(wrapper, "__code__", None)
    if code is None or "pydantic_wrapper" not in wrapper.__globals__:
        return None

    def give_arguments(*args: Any, **kwargs: Any) -> Any:
        return args[1:] if is_bound else args, kwargs

    cells = dict(zip(code.co_freevars, wrapper.__closure__ or (), strict=True))
    if "task_fun" not in cells:
        return None
    cells["task_fun"] = types.CellType(give_arguments)
    convert = types.FunctionType(code, wrapper.__globals__, closure=tuple(cells.values()))
    return types.MethodType(convert, task) if is_bound else convert
