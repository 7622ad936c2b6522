"""A task on its way into the broker, and on its way out. `entries.lua` has the stored form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from fairqueue._broker.names import escape, escape_once, unescape

NO_ITEM = "-"


def _earlier(one_ms: int, other_ms: int) -> int:
    """Of two times, where 0 is none."""
    return min(one_ms or other_ms, other_ms or one_ms)


class Item(TypedDict):
    """What makes a task an item of a fan-out. It travels to the worker as JSON."""

    # The run's id and the item's index in it.
    place: str
    # The id of the task whose result is the item's.
    id: str
    timeout: float | None


@dataclass(slots=True)
class NewTask:
    """A task from its call to the store. Routing and serializing fill in `queue` and `payload`."""

    queue: str
    tenant: str
    task_id: str
    name: str
    payload: bytes = b""
    # One digit. The lowest runs first.
    priority: int = 0
    # As `names.resource_set` joins them.
    resources: str = ""
    cost: float = 1
    importance: int = 1
    # Milliseconds on the producer's clock, or 0.
    eta_ms: int = 0
    deadline_ms: int = 0
    # Celery's `expires`. The task is dropped then too, but later steps inherit only a deadline.
    expires_ms: int = 0
    # A deadline that came from the broker, and so is on its clock.
    inherited_ms: int = 0
    # It carries on work that has started, as a retry or a chain's next link does. Such a task is
    # charged, and never refused.
    is_started: bool = False
    # Its tenant was given to a whole canvas, and so holds for every later step.
    is_pinned: bool = False
    item: Item | None = None

    @property
    def earliest_deadline_ms(self) -> int:
        return _earlier(self.deadline_ms, self.inherited_ms)

    def pack(self) -> bytes:
        head = (
            f"{escape(self.queue)} {escape(self.tenant)} {self.priority}{self.resources} "
            f"{self.eta_ms} {_earlier(self.deadline_ms, self.expires_ms)} {self.inherited_ms} "
            f"{self.cost:.14g} {self.item['place'] if self.item else NO_ITEM} "
            f"{escape_once(self.task_id)} {escape(self.name)} "
        )
        return head.encode() + self.payload


class StoredTask(NamedTuple):
    queue: str
    tenant: str
    priority: int
    resources: str
    due_ms: int
    deadline_ms: int
    cost: float
    # How many times it was lost with its worker.
    tries: int
    item: str
    task_id: str
    name: str
    payload: bytes
    redelivered: bool = False

    @classmethod
    def parse(cls, stored: bytes) -> StoredTask:
        queue, tenant, lane, due, _, deadline, cost, tries, flags, item, task_id, name, payload = (
            stored.split(b" ", 12)
        )
        return cls(
            unescape(queue),
            unescape(tenant),
            int(lane[:1]),
            lane[1:].decode(),
            int(due),
            int(deadline),
            float(cost),
            int(tries),
            item.decode(),
            unescape(task_id),
            unescape(name),
            payload,
            int(flags) >= 2,
        )
