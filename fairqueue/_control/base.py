"""What every controller shares: its bounds, its stored state, and its answer to a drop.

Feedback is late. A call reports one latency after it starts, and a fleet learns of a new limit
later still. A controller that moved on every sample would answer one cause many times, and swing
from bound to bound. So a sample moves the limit only if its call ran under the present one.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

Outcome = Literal["success", "dropped", "ignored"]

# While nothing succeeds, no new call may start for a long time, so older calls' drops must cut
# too. This spaces those cuts, so that one batch of them cannot take the limit to its floor.
_STALL_CUT_GAP_S = 0.075
# Absorbs rounding in `at_s - latency_s`, and in a stored time.
_CLOCK_SLACK_S = 1e-4


class Sample(NamedTuple):
    outcome: Outcome
    latency_s: float
    in_flight: int  # When this call started, itself included.
    at_s: float  # When it ended, or was seen to be slow.


def started_since(sample: Sample, moment_s: float | None) -> bool:
    return moment_s is None or sample.at_s - sample.latency_s >= moment_s - _CLOCK_SLACK_S


class Controller(ABC):
    """Samples in, limit out. Not thread-safe."""

    _KIND: ClassVar[str]
    _BACKOFF: ClassVar[float]
    # The attributes, less their underscore, that make up the state.
    _STORED: ClassVar[tuple[str, ...]] = ("estimate", "changed_s", "cut_s", "stalled")

    def __init__(self, *, limit: int, min_limit: int, max_limit: int, slow_s: float | None) -> None:
        for name, value in (("limit", limit), ("min_limit", min_limit), ("max_limit", max_limit)):
            if isinstance(value, bool) or not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} is a whole number, 1 or more, not {value!r}")
        if not min_limit <= limit <= max_limit:
            raise ValueError(
                f"limit ({limit}) must lie from min_limit ({min_limit}) to max_limit ({max_limit})"
            )
        if slow_s is not None and not 0 < slow_s < math.inf:
            raise ValueError(f"slow must be more than 0 seconds, not {slow_s!r}")
        self._min_limit = min_limit
        self._max_limit = max_limit
        self._slow_s = slow_s
        self._estimate = float(limit)
        self._changed_s: float | None = None
        self._cut_s: float | None = None
        self._stalled = False  # Nothing has succeeded since the last cut.

    @property
    def limit(self) -> int:
        """The limit to enforce now."""
        return self._min_limit if self.probing else math.floor(self._estimate + 1e-9)

    @property
    def probing(self) -> bool:
        """Whether the limit is held at `min_limit` to measure the unloaded latency."""
        return False

    def observe(self, sample: Sample) -> None:
        if sample.outcome == "ignored":
            return
        if sample.outcome == "dropped" or sample.latency_s > (self._slow_s or math.inf):
            self._on_drop(sample)
        # A clock that was stepped gives a latency below zero, which says nothing.
        elif 0 <= sample.latency_s < math.inf:
            self._stalled = False
            self._on_success(sample)

    def state(self) -> dict[str, Any]:
        return {"kind": self._KIND} | {name: getattr(self, f"_{name}") for name in self._STORED}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from `state()`, within the present bounds. Another kind's state is ignored."""
        if state.get("kind") != self._KIND:
            return
        for name in self._STORED:
            if name in state:
                setattr(self, f"_{name}", state[name])
        self._estimate = self._bounded(self._estimate)

    @abstractmethod
    def _on_success(self, sample: Sample) -> None: ...

    def _on_drop(self, sample: Sample) -> None:
        is_new_cause = started_since(sample, self._cut_s) and sample.in_flight <= math.ceil(
            self._estimate
        )
        if (
            self._cut_s is None
            or is_new_cause
            or (self._stalled and sample.at_s - self._cut_s >= _STALL_CUT_GAP_S)
        ):
            self._move(self._estimate * self._BACKOFF, sample.at_s)
            self._cut_s = sample.at_s
            self._stalled = True

    def _is_current(self, sample: Sample) -> bool:
        return started_since(sample, self._changed_s) and sample.in_flight <= self.limit

    def _is_in_use(self, in_flight: int) -> bool:
        """With under half of the limit in use, latency cannot show if it is too high or too low."""
        return in_flight * 2 >= self.limit

    def _move(self, estimate: float, at_s: float) -> None:
        self._estimate = self._bounded(estimate)
        self._changed_s = at_s

    def _bounded(self, estimate: float) -> float:
        return float(min(max(estimate, self._min_limit), self._max_limit))
