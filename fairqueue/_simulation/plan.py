"""What the replay and the FIFO baseline share: the workers' slots, and each task's fate."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from fairqueue._policy.model import Policy
from fairqueue._simulation.trace import Trace

Section = TypeVar("Section", bound=BaseModel)


class Fate(NamedTuple):
    # "ran", "expired", or the reason for a refusal.
    outcome: str
    # When it started, expired or was refused, counted from the trace's first task.
    at_us: int


class Pool(NamedTuple):
    queues: tuple[str, ...]
    slots: int
    # Its worker's queues that keep slots, which they do even if the trace has no task for them.
    keeping: tuple[str, ...]


def pools_for(trace: Trace, policy: Policy, slots: int) -> list[Pool]:
    """As `fairqueue fleet` runs them: a worker for each patient queue, and one for the rest."""
    rules = {name: policy._queue(name) for name in sorted({task.queue for task in trace.tasks})}
    urgent = tuple(name for name, queue in rules.items() if not queue.patient)
    keeping = sorted(name for name in policy._keeping_queues if not policy._queue(name).patient)
    patient = [
        Pool((name,), queue.concurrency or 1, (name,) if queue._kept_slots else ())
        for name, queue in rules.items()
        if queue.patient
    ]
    return [Pool(urgent, slots, tuple(keeping)), *patient] if urgent else patient


def changed(section: Section, **keys: Any) -> Section:
    """A copy of a policy, or of a part of one. `model_copy` would keep its cached properties."""
    return section.model_construct(**dict(section) | keys)
