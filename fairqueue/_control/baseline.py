"""The unloaded latency, against which Vegas and Gradient2 judge the present one.

A controller that takes its baseline under load mistakes overload for health. So the baseline is
measured in a probe, with the limit held at `min_limit`: at the start, and now and then.
If the load is that light anyway when a later probe is due, the limit is left where it is.
"""

from __future__ import annotations

from abc import abstractmethod

from fairqueue._control.base import Controller, Sample, started_since

# A probe takes some rounds of `min_limit` calls, since the first to end are the quickest. Then it
# ends when it has enough samples, or when it has lasted long enough.
_PROBE_ROUNDS = 3
_PROBE_SAMPLES = 12
_PROBE_ENOUGH_S = 2.0
# The rest between probes is a multiple of the last one's length, which bounds their cost at 2%.
_REST_FACTOR = 50
_MIN_REST_S = 30.0
# A probe that an outage drew out must not put off the next one for days.
_MAX_PROBE_LATENCIES = 20
_MIN_LATENCY_S = 1e-6


class BaselineController(Controller):
    _STORED = (
        *Controller._STORED,
        *("baseline_s", "next_probe_s", "probe_from_s", "probe_count", "probe_total_s"),
    )

    _baseline_s = 0.0
    _next_probe_s: float | None = None  # None while a probe holds the limit down.
    _probe_from_s: float | None = None
    _probe_count = 0
    _probe_total_s = 0.0

    @property
    def probing(self) -> bool:
        return self._next_probe_s is None

    @abstractmethod
    def _on_baseline(self) -> None:
        """A probe has ended."""

    @abstractmethod
    def _on_latency(self, sample: Sample) -> None:
        """A call has succeeded outside a probe."""

    def _on_success(self, sample: Sample) -> None:
        sample = sample._replace(latency_s=max(sample.latency_s, _MIN_LATENCY_S))
        if self._next_probe_s is None:
            self._probe(sample)
        elif sample.at_s < self._next_probe_s:
            self._on_latency(sample)
        elif sample.in_flight <= self._min_limit:
            self._probe(sample)
        else:
            self._next_probe_s = None
            self._probe_from_s = sample.at_s
            self._probe_count, self._probe_total_s = 0, 0.0

    def _probe(self, sample: Sample) -> None:
        if sample.in_flight > self._min_limit or not started_since(sample, self._probe_from_s):
            return
        if self._probe_from_s is None:
            self._probe_from_s = sample.at_s - sample.latency_s
        self._probe_count += 1
        self._probe_total_s += sample.latency_s
        if self._probe_count < _PROBE_ROUNDS * self._min_limit:
            return
        if self._probe_count < _PROBE_SAMPLES and self._probe_total_s < _PROBE_ENOUGH_S:
            return
        self._baseline_s = self._probe_total_s / self._probe_count
        length_s = min(sample.at_s - self._probe_from_s, _MAX_PROBE_LATENCIES * self._baseline_s)
        self._next_probe_s = sample.at_s + max(_MIN_REST_S, _REST_FACTOR * length_s)
        self._probe_from_s, self._probe_count, self._probe_total_s = None, 0, 0.0
        self._move(self._estimate, sample.at_s)
        self._on_baseline()
