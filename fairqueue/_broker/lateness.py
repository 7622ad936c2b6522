"""Judges each tenant's wait by its own `alert_age`, or else by its queue's.

The queue's indexes give counts and the first few of each order, so the work is the same at any
number of tenants. Work whose time has come is in none of them until a worker has moved it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fairqueue._broker.records import QueueSnapshot, Record
from fairqueue._broker.rules import NEVER_LATE
from fairqueue._broker.stats import OwnAlertAge
from fairqueue._policy.model import Policy


def own_alert_age(tenant: Record) -> OwnAlertAge:
    """The one that the queue's indexes go by."""
    return "never" if tenant["alert_age"] == NEVER_LATE else tenant["alert_age"] / 1000 or None


def late_from(own: OwnAlertAge, of_queue: float) -> float:
    return math.inf if own == "never" else own or of_queue


def shortest_alert_age(policy: Policy) -> float:
    layers = (policy.defaults, *policy.plans.values(), *policy.tenants.values())
    ages = (layer.alert_age for layer in layers)
    return min((age for age in ages if isinstance(age, int | float)), default=math.inf)


class Head(NamedTuple):
    """A tenant's oldest task that is not held."""

    tenant: str
    age: float
    alert_age: float
    has_own_alert_age: bool

    @property
    def is_late(self) -> bool:
        return self.age >= self.alert_age


class Unmoved(NamedTuple):
    """The age of a tenant that has unmoved work, and the age that the indexes have for it."""

    age: float
    listed_age: float


class Lateness:
    """`own_ages` has those of the tenants whose records were read, which all of `unmoved` were."""

    def __init__(
        self,
        snapshot: QueueSnapshot,
        alert_age: float,
        own_ages: Mapping[str, OwnAlertAge],
        unmoved: Mapping[str, Unmoved],
    ) -> None:
        self._snapshot, self._alert_age, self._own_ages = snapshot, alert_age, own_ages
        heads = {head.tenant: head for head in self._listed_heads()}
        self.late_tenants = snapshot.late + snapshot.own_late
        for name, (age, listed_age) in unmoved.items():
            listed_age = max(listed_age, heads[name].age if name in heads else 0)
            heads[name] = head = self._head(name, age, own_ages[name])
            self.late_tenants += head.is_late and listed_age < head.alert_age
        is_paused = snapshot.record["is_paused"]
        self._heads = [head for head in heads.values() if head.age and not is_paused]
        self.late_tenants = 0 if is_paused else self.late_tenants

    def _head(self, name: str, age: float, own: OwnAlertAge) -> Head:
        return Head(name, age, late_from(own, self._alert_age), own is not None)

    def _listed_heads(self) -> Iterator[Head]:
        snapshot = self._snapshot

        def age(since_ms: float) -> float:
            return max(0, snapshot.now_ms - since_ms) / 1000

        for name, since_ms in snapshot.oldest.items():
            yield self._head(name, age(since_ms), None)
        for name, since_ms in snapshot.own_oldest.items():
            at_ms = snapshot.late_at.get(name)
            # One that is not among the first to be late cannot be the worst, whatever its age is.
            yield self._head(name, age(since_ms), (at_ms - since_ms) / 1000 if at_ms else "never")
        for name, at_ms in snapshot.late_at.items():
            own = self._own_ages.get(name)
            if name not in snapshot.own_oldest and isinstance(own, float):
                yield self._head(name, age(at_ms - round(own * 1000)), own)

    def oldest(self) -> Head | None:
        return max(self._heads, key=lambda head: head.age, default=None)

    def worst_first(self, at_most: float = math.inf) -> list[Head]:
        """Those past an age of their own, since they page; then by how soon each is late.

        No tenant's alert age counts as more than `at_most`.
        """
        heads = (head._replace(alert_age=min(head.alert_age, at_most)) for head in self._heads)
        return sorted(
            (head for head in heads if head.alert_age < math.inf),
            key=lambda it: (not (it.is_late and it.has_own_alert_age), it.alert_age - it.age),
        )
