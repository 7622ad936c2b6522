"""Lets everyone who asks for the same thing within a moment share one reading of it."""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
_MOST_KEPT = 256
# A reading that took longer than this was held up by something other than its own work.
_SLOWEST_S = 0.25


@dataclass
class _Reading:
    """Whoever holds the lock reads, and the others wait for its value."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None
    ended_at: float = -math.inf
    took_s: float = 0


class SharedReadings:
    """Any thread may call it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._readings: OrderedDict[Hashable, _Reading] = OrderedDict()

    def get(self, key: Hashable, read: Callable[[], T], seconds: float, rest: float) -> T:
        """A value is good for `seconds`, or for `rest` times as long as it took to read."""
        with self._lock:
            reading = self._readings.setdefault(key, _Reading())
            self._readings.move_to_end(key)
            if len(self._readings) > _MOST_KEPT:
                self._readings.popitem(last=False)
        with reading.lock:
            if (started := self._clock()) >= reading.ended_at + max(seconds, rest * reading.took_s):
                reading.value, reading.ended_at = read(), self._clock()
                reading.took_s = min(_SLOWEST_S, reading.ended_at - started)
            value: T = reading.value
            return value

    def clear(self) -> None:
        with self._lock:
            self._readings.clear()
