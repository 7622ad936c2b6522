"""What a change is made of."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fairqueue._console.visit import Visit


class BadForm(Exception):
    """A value was refused. The form is shown again, as it was typed."""


class Outcome(NamedTuple):
    message: str
    is_done: bool = True
    # Where to go, if not back.
    then: str | None = None


class Question(NamedTuple):
    title: str
    detail: str
    # None if there is nothing to do.
    button: str | None
    # Tasks that die after this time are not in the count, and so are left alone.
    until_ms: int | None = None


class Change(NamedTuple):
    make: Callable[[Visit], Outcome]
    # What cannot be undone asks this first.
    ask: Callable[[Visit], Question] | None = None
