"""The CoDel signal, which tells a standing queue from a burst that drains."""

from __future__ import annotations

import math


class CoDel:
    """Overloaded once the least wait over a whole interval has stayed above the target.

    The flag then stays up for one more interval. Shedding empties the queue at once, and
    would otherwise lower the flag that caused it.
    """

    def __init__(self, target_s: float = 0.005, interval_s: float = 0.1) -> None:
        for name, value in (("target", target_s), ("interval", interval_s)):
            if not 0 < value < math.inf:
                raise ValueError(f"the {name} must be more than 0 seconds, not {value!r}")
        self._target_s = target_s
        self._interval_s = interval_s
        self._above_since_s = math.inf
        self._overloaded_until_s = -math.inf

    def observe(self, wait_s: float, at_s: float) -> None:
        """Record how long the head of the queue has waited, or 0 for an empty queue."""
        if wait_s <= self._target_s:
            self._above_since_s = math.inf
            return
        self._above_since_s = min(self._above_since_s, at_s)
        if at_s - self._above_since_s >= self._interval_s:
            self._overloaded_until_s = at_s + self._interval_s

    def overloaded(self, at_s: float) -> bool:
        return at_s < self._overloaded_until_s

    def should_shed(self, wait_s: float, at_s: float) -> bool:
        return wait_s > 2 * self._target_s and self.overloaded(at_s)
