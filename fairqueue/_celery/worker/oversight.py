"""Watches the few running tasks that need it: adaptive resources' holders, and timed items."""

from __future__ import annotations

import math
import threading
import time
from typing import Any

from fairqueue._broker import runs
from fairqueue._broker.broker import Broker
from fairqueue._celery.worker.lease import Lease
from fairqueue._limits.governor import GOVERN_EVERY_S, govern


class Oversight:
    """The consumer's thread adds leases with `watch`. The oversight thread does everything else."""

    def __init__(self, broker: Broker, pool: Any) -> None:
        # Set when `step` has new work.
        self.wake = threading.Event()
        self._broker = broker
        # Threads and the solo pool cannot end a task at its time limit.
        self._times_items = not (pool.uses_semaphore or pool.is_green)
        self._holders: set[Lease] = set()
        self._timed: set[Lease] = set()
        self._governed_at = -math.inf

    def watch(self, lease: Lease) -> None:
        """Notes a task that has started."""
        if self._times_items and lease.metadata.get("item", {}).get("timeout"):
            self._timed.add(lease)
            self.wake.set()
        if lease.stored.resources and any(
            r.adaptive for r in self._broker.policy().resources.values()
        ):
            self._holders.add(lease)
            if len(self._holders) == 1:
                self.wake.set()

    def step(self) -> float | None:
        wake_at = min(self._govern(), self._time_items_out())
        return None if wake_at == math.inf else max(0.001, wake_at - time.monotonic())

    def _govern(self) -> float:
        now = time.monotonic()
        if self._holders and now - self._governed_at >= GOVERN_EVERY_S:
            self._governed_at = now
            for copy in {copy for one in list(self._holders) for copy in one.stored.copies}:
                govern(self._broker, copy)
            # An ended task stays for one more period, so that its latency sample is acted on.
            ended_by = now - GOVERN_EVERY_S
            self._holders -= {one for one in list(self._holders) if 0 < one.ended_at < ended_by}
        return self._governed_at + GOVERN_EVERY_S if self._holders else math.inf

    def _time_items_out(self) -> float:
        next_at = math.inf
        for lease in list(self._timed):
            item = lease.metadata["item"]
            times_out_at = lease.started_at + item["timeout"]
            is_running = lease.started_at and not lease.ending
            if is_running and time.monotonic() < times_out_at:
                next_at = min(next_at, times_out_at)
                continue
            if is_running:
                runs.settle(self._broker.of_tenant(lease.stored.tenant), item["place"], b"t")
            self._timed.discard(lease)
        return next_at
