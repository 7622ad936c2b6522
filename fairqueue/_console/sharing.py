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
# A slow reading is kept for this many times as long as it took, so that it is made less often.
_REST_FACTOR, _LONGEST_REST_S = 40, 10.0


@dataclass
class _Reading:
    """Whoever holds the lock reads, and the others wait for its value."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None
    good_until: float = -math.inf


class SharedReadings:
    """Any thread may call it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._readings: OrderedDict[Hashable, _Reading] = OrderedDict()

    def get(self, key: Hashable, read: Callable[[], T], seconds: float) -> T:
        with self._lock:
            reading = self._readings.setdefault(key, _Reading())
            self._readings.move_to_end(key)
            if len(self._readings) > _MOST_KEPT:
                self._readings.popitem(last=False)
        with reading.lock:
            if (started := self._clock()) >= reading.good_until:
                reading.value = read()
                rest_s = min(_LONGEST_REST_S, (self._clock() - started) * _REST_FACTOR)
                reading.good_until = self._clock() + max(seconds, rest_s)
            value: T = reading.value
            return value

    def clear(self) -> None:
        with self._lock:
            self._readings.clear()
