"""Hooks in Celery's signals."""

from __future__ import annotations

from typing import Any

from fairqueue._hooks.hook import Hook, Method

HOOKS = [
    Hook(
        "celery.utils.dispatch.signal:Signal",
        "_live_receivers",
        "No signal says that a publish failed, and only tracers must be told that it ended.",
    ),
]


def receivers_of(signal: Any, sender: object) -> list[Method]:
    return list(signal._live_receivers(sender))
