"""Additive increase, multiplicative decrease: + 1 on a success, x 0.9 on a drop or a slow call."""

from __future__ import annotations

from fairqueue._control.base import Controller, Sample


class Aimd(Controller):
    _KIND = "aimd"
    _BACKOFF = 0.9

    def _on_success(self, sample: Sample) -> None:
        if self._is_current(sample) and self._is_in_use(sample.in_flight):
            self._move(self._estimate + 1, sample.at_s)
