"""Hooks in one Celery app."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from celery import Task, _state

from fairqueue._hooks.hook import Hook, Method, Wrap

_APP, _AMQP, _TASK = "celery.app.base:Celery", "celery.app.amqp:AMQP", "celery.app.task:Task"
HOOKS = [
    Hook(_APP, "send_task", "Every task passes here, and a signal's receiver cannot refuse one."),
    Hook(_APP, "_preconf", "Reading `app.conf` would load the settings before Django is ready."),
    Hook(_APP, "_pool", "A pool that was made before FairQueue leads to the stock lists."),
    Hook(_AMQP, "_producer_pool", "As for `_pool`."),
    Hook(_AMQP, "Connection", "Marks the app's connections, whenever their settings are loaded."),
    Hook("celery._state", "_task_stack", "`current_task` hides the task around an `apply()`."),
    Hook(_TASK, "delay", "`adelay` and `aapply_async` go beside it, where every task finds them."),
    Hook(_TASK, "request_stack", "The thread that publishes for `adelay` needs the parent task."),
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


def thread_state() -> contextlib.AbstractContextManager[None]:
    """This thread's current app and running tasks, for a thread of ours to enter."""
    app = _state.get_current_app()
    running = [(task, task.request) for task in _state._task_stack.stack]

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        app.set_current()
        with contextlib.ExitStack() as undo:
            for task, request in running:
                for stack, top in ((_state._task_stack, task), (task.request_stack, request)):
                    stack.push(top)
                    undo.callback(stack.pop)
            yield

    return entered()


class _AddedMethod:
    def __init__(self, method: Method, is_for: Callable[[Any], bool]) -> None:
        self.method, self.is_for = method, is_for

    def __get__(self, task: Any, owner: type) -> Any:
        name = self.method.__name__
        # A mixin's own may come after `Task` among the bases.
        with contextlib.suppress(AttributeError):
            return getattr(super(Task, owner if task is None else task), name)
        if task is None:
            return self.method
        if not self.is_for(task.app):
            raise AttributeError(f"task {task.name} has no {name}, as its app has no FairQueue")
        return types.MethodType(self.method, task)


def add_task_method(method: Method, *, is_for: Callable[[Any], bool]) -> None:
    """Gives it to each task whose app it `is_for`, unless the task has something of that name."""
    if method.__name__ not in vars(Task):
        setattr(Task, method.__name__, _AddedMethod(method, is_for))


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
