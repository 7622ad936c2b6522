"""A task on its way into the broker, and on its way out. `entries.lua` has the stored form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fairqueue._broker.names import escape, escape_once, unescape

NO_ITEM = "-"


@dataclass(slots=True)
class NewTask:
    queue: str
    tenant: str
    task_id: str
    name: str
    payload: bytes = b""
    priority: int = 0
    gate: str = ""
    cost: float = 1
    importance: int = 1
    # Milliseconds on the producer's clock, or 0.
    eta_ms: int = 0
    deadline_ms: int = 0
    # A deadline that came from the broker, and so is on its clock.
    inherited_ms: int = 0
    item: str = NO_ITEM

    def pack(self) -> bytes:
        head = (
            f"{escape(self.queue)} {escape(self.tenant)} {self.priority}{self.gate} {self.eta_ms} "
            f"{self.deadline_ms} {self.inherited_ms} {self.cost:.14g} {self.item} "
            f"{escape_once(self.task_id)} {escape(self.name)} "
        )
        return head.encode() + self.payload


class StoredTask(NamedTuple):
    queue: str
    tenant: str
    priority: int
    gate: str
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
