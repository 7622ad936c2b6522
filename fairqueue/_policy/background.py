"""Long computations that must not stop the rest of the process."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import TypeVar, cast

from fairqueue._errors import PolicyError

T = TypeVar("T")


def compute(function: Callable[[], T]) -> T:
    """Calls a function that uses no socket and no lock, from a background thread.

    Under gevent or eventlet that thread is a greenlet, which nothing can interrupt. The function
    then runs in the library's pool of real threads.
    """

    def attempt() -> T | PolicyError:
        try:
            return function()
        except PolicyError as error:
            return error  # Those pools print the traceback of whatever is raised in them.

    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent and gevent.is_module_patched("threading"):
        result = importlib.import_module("gevent").get_hub().threadpool.apply(attempt)
    elif eventlet and eventlet.is_monkey_patched("thread"):
        result = importlib.import_module("eventlet.tpool").execute(attempt)
    else:
        result = attempt()
    if isinstance(result, PolicyError):
        raise result
    return cast(T, result)
