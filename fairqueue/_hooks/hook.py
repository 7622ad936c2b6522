"""How a hook is listed, and how a method is replaced."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

Method = Callable[..., Any]
# Takes the original method, and returns the one to use in its place.
Wrap = Callable[[Method], Method]


class Hook(NamedTuple):
    # The class ("module:Class") or the module that has the name.
    owner: str
    name: str
    reason: str
    # The first release of Celery that has it, if some that are supported do not.
    since: tuple[int, int] = (0, 0)

    @property
    def label(self) -> str:
        return f"{self.owner.rpartition(':')[2]}.{self.name}"


def replace_method(owner: type, name: str, wrap: Wrap) -> None:
    """Replaces a method for the whole process, once."""
    original = getattr(owner, name)
    if not getattr(original, "wrapped_by_fairqueue", False):
        replacement = functools.wraps(original)(wrap(original))
        replacement.wrapped_by_fairqueue = True  # type: ignore[attr-defined]
        setattr(owner, name, replacement)
