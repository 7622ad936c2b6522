"""State that a forked child must not share with its parent."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """One value for each process, made on first use.

    It goes by the process id, since some servers (uWSGI by default) fork without running
    Python's at-fork hooks.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._by_pid: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()
        try:
            return self._by_pid[pid]
        except KeyError:
            # An ancestor's id may be given to a later child, which must not find its value.
            for other in [other for other in list(self._by_pid) if other != pid]:
                self._by_pid.pop(other, None)
            return self._by_pid.setdefault(pid, self._make())
