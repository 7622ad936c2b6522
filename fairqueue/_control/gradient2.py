"""Gradient2: scale the limit by the ratio of long-run to recent latency, plus room to grow.

An upstream that serves K calls at once gives a gradient near K / limit, so the limit settles
near K + sqrt(limit). Latency alone cannot take it below 4, where half the limit is its root.
"""

from __future__ import annotations

import math

from fairqueue._control.base import Sample
from fairqueue._control.baseline import BaselineController

_SHORT_WEIGHT = 0.2
_LONG_WEIGHT = 0.01
_SMOOTHING = 0.2
_MIN_GRADIENT = 0.5
# Left free, the long average follows an overload up, and the gradient returns to 1.
_MAX_LONG_OVER_BASELINE = 1.1


class Gradient2(BaselineController):
    _KIND = "gradient2"
    # A drop is a step at the least gradient, with no room to grow.
    _BACKOFF = 1 - _SMOOTHING * (1 - _MIN_GRADIENT)
    _STORED = (*BaselineController._STORED, "short_s", "long_s")

    _short_s = 0.0
    _long_s = 0.0

    def _on_baseline(self) -> None:
        self._short_s = self._long_s = self._baseline_s

    def _on_latency(self, sample: Sample) -> None:
        self._short_s += _SHORT_WEIGHT * (sample.latency_s - self._short_s)
        self._long_s += _LONG_WEIGHT * (sample.latency_s - self._long_s)
        self._long_s = min(self._long_s, _MAX_LONG_OVER_BASELINE * self._baseline_s)
        if not (self._is_current(sample) and self._is_in_use(sample.in_flight)):
            return
        gradient = min(max(self._long_s / self._short_s, _MIN_GRADIENT), 1.0)
        target = gradient * self._estimate + math.sqrt(self._estimate)
        self._move(self._estimate + _SMOOTHING * (target - self._estimate), sample.at_s)
