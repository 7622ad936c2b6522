"""Vegas: keep a few calls queued at the upstream, as told by latency above the baseline.

For each window of samples, queue = limit x (1 - baseline / latency). An upstream that serves K
calls at once shows a queue of limit - K, so the limit settles from K + 2 to K + 4.
"""

from __future__ import annotations

from fairqueue._control.base import Sample
from fairqueue._control.baseline import BaselineController

_WINDOW = 20
_GROW_BELOW = 2
_CUT_ABOVE = 4
# A window quicker than the baseline shows that the baseline is too high. It moves only part of
# the way, since the least of many noisy windows is too low.
_BASELINE_WEIGHT = 0.1


class Vegas(BaselineController):
    _KIND = "vegas"
    _BACKOFF = 0.7
    _STORED = (*BaselineController._STORED, "count", "total_s", "peak")

    _count = 0
    _total_s = 0.0
    _peak = 0

    def _on_baseline(self) -> None:
        self._open_window()

    def _on_latency(self, sample: Sample) -> None:
        if not self._is_current(sample):
            return
        self._count += 1
        self._total_s += sample.latency_s
        self._peak = max(self._peak, sample.in_flight)
        if self._count < _WINDOW:
            return
        latency_s = self._total_s / self._count
        queue = self.limit * (1 - self._baseline_s / latency_s)
        is_in_use = self._is_in_use(self._peak)
        if is_in_use and queue > _CUT_ABOVE:
            self._move(self._estimate * self._BACKOFF, sample.at_s)
        elif is_in_use and queue < _GROW_BELOW:
            self._move(self._estimate + 1, sample.at_s)
        self._baseline_s -= _BASELINE_WEIGHT * max(0.0, self._baseline_s - latency_s)
        self._open_window()

    def _move(self, estimate: float, at_s: float) -> None:
        super()._move(estimate, at_s)
        self._open_window()

    def _open_window(self) -> None:
        self._count, self._total_s, self._peak = 0, 0.0, 0
