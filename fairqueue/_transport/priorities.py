"""Between kombu's `priority_steps` and the broker's priorities, which are single digits."""

from __future__ import annotations

from collections.abc import Sequence

_LAST = 9


def digit_of(step: int, steps: Sequence[int]) -> int:
    """The step itself if every step is a digit, and else its place among the steps."""
    return step if max(steps) <= _LAST else min(_LAST, list(steps).index(step))


def step_of(digit: int, steps: Sequence[int]) -> int:
    return digit if max(steps) <= _LAST else steps[min(digit, len(steps) - 1)]
