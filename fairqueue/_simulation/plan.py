"""What the replay and the FIFO baseline share: the workers' slots, and each task's fate."""

from __future__ import annotations

from typing import NamedTuple

from fairqueue._policy.model import Policy
from fairqueue._simulation.trace import Trace


class Fate(NamedTuple):
    # "ran", "expired", or the reason for a refusal.
    outcome: str
    # When it started, expired or was refused, counted from the trace's first task.
    at_us: int


class Pool(NamedTuple):
    queues: tuple[str, ...]
    slots: int


def pools_for(trace: Trace, policy: Policy, slots: int) -> list[Pool]:
    """As `fairqueue fleet` runs them: a worker for each patient queue, and one for the rest."""
    rules = {name: policy._queue(name) for name in sorted({task.queue for task in trace.tasks})}
    urgent = tuple(name for name, queue in rules.items() if not queue.patient)
    patient = [Pool((name,), q.concurrency or 1) for name, q in rules.items() if q.patient]
    return [Pool(urgent, slots), *patient] if urgent else patient
