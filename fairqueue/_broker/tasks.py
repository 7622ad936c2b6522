"""A task on its way into the broker, and on its way out. `records/task.lua` has the stored form."""

from __future__ import annotations

import json
import struct
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from fairqueue._broker.names import Copy, escape, escape_once, owner_name, parse_owner, unescape

NO_ITEM = "-"
# What stands for the priority of a task that has been bumped.
BUMPED = "."
_REQUEST_NUMBERS, _TAIL_NUMBERS = struct.Struct("<dddB"), struct.Struct("<dHI")
_HEAD_NUMBERS = struct.Struct("<BBHddd")
# A larger payload is stored apart from the task's record, except for the part that is kept.
_MOST_INLINE, _MOST_KEPT = 1024, 8192
_REDELIVERED = 2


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


class Flow(TypedDict, total=False):
    """A task's keys and amounts, which `records/task.lua` explains. Names and keys are escaped."""

    keys: dict[str, str]
    tokens: dict[str, float]
    order: str
    unique: str
    is_retry: bool
    merges: bool
    debounce: int
    max_debounce: int


class Billing(TypedDict, total=False):
    """How a task is charged and refunded, which `limits/charges.lua` explains."""

    is_retry: bool
    is_free: bool
    refund_on: str


def flow_text(flow: Flow | None, billing: Billing | None = None) -> str:
    fields = {**(flow or {}), "billing": billing} if billing else flow
    return json.dumps(fields, separators=(",", ":")) if fields else ""


def _parse_flow(text: bytes) -> Flow | None:
    fields = json.loads(text)
    fields.pop("billing", None)
    return fields or None


class PackedTask(NamedTuple):
    """The first two are the scripts' arguments for one task."""

    request: bytes
    overflow: bytes
    # What it adds to its queue's bytes.
    size: int


@dataclass(slots=True)
class NewTask:
    """A task from its call to the store. Routing and serializing fill in `queue` and `payload`."""

    queue: str
    tenant: str
    task_id: str
    name: str
    payload: bytes = b""
    # How much of the payload a report of it needs once it is revoked, or 0 for all.
    kept: int = 0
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
    # Its tenant, or its member, was given to a whole canvas, and so holds for every later step.
    is_pinned: bool = False
    is_member_pinned: bool = False
    # A report of it, once it is revoked, must read its body: for a chord or later steps there.
    needs_body: bool = True
    item: Item | None = None
    flow: Flow | None = None
    billing: Billing | None = None
    member: str | None = None

    @property
    def earliest_deadline_ms(self) -> int:
        return _earlier(self.deadline_ms, self.inherited_ms)

    def pack(self) -> PackedTask:
        payload, kept = self.payload, self.kept if self.kept <= _MOST_KEPT else 0
        inline = len(payload) if len(payload) <= _MOST_INLINE else kept
        item = self.item["place"] if self.item else ""
        owner, extra = owner_name(self.tenant, self.member), flow_text(self.flow, self.billing)
        names = f"{escape(self.queue)}\0{owner}\0{item}\0{escape(self.name)}\0{extra}\0"
        tail = _TAIL_NUMBERS.pack(self.cost, kept, len(payload) - inline) + names.encode()
        deadline_ms = _earlier(self.deadline_ms, self.expires_ms)
        front = _REQUEST_NUMBERS.pack(self.eta_ms, deadline_ms, self.inherited_ms, self.importance)
        place = f"{escape_once(self.task_id)}\0{self.priority}{self.resources}\0".encode()
        request = b"".join((front, place, tail, payload[:inline]))
        return PackedTask(request, payload[inline:], len(tail) + len(payload))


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
    # The number of its arrival in its queue.
    seq: int = 0
    flow: Flow | None = None
    member: str | None = None

    @property
    def copies(self) -> list[Copy]:
        """Those that it needs."""
        keys = self.flow.get("keys", {}) if self.flow else {}
        names = filter(None, self.resources.split("+"))
        return [Copy.parse(f"{name}={keys.get(name, '')}") for name in names]

    def key(self, kind: str) -> str:
        """Its "order" or its "unique" key, or empty."""
        return unescape(str((self.flow or {}).get(kind, "")))

    @classmethod
    def parse(cls, ref: bytes, record: bytes, overflow: bytes) -> StoredTask:
        _, flags, tries, due_ms, seq, deadline_ms = _HEAD_NUMBERS.unpack_from(record)
        tail_at = record.index(0, _HEAD_NUMBERS.size) + 1
        lane = record[_HEAD_NUMBERS.size : tail_at - 1].decode()
        cost = _TAIL_NUMBERS.unpack_from(record, tail_at)[0]
        names_at = tail_at + _TAIL_NUMBERS.size
        queue, owner, item, name, extra, inline = record[names_at:].split(b"\0", 5)
        tenant, member = parse_owner(owner)
        return cls(
            unescape(queue),
            tenant,
            0 if lane[0] == BUMPED else int(lane[0]),
            lane[1:].removeprefix("!"),
            int(due_ms),
            int(deadline_ms),
            cost,
            tries,
            item.decode() or NO_ITEM,
            unescape(ref.partition(b"#")[0]),
            unescape(name),
            inline + overflow,
            bool(flags & _REDELIVERED),
            int(seq),
            _parse_flow(extra) if extra else None,
            member,
        )

    @classmethod
    def parse_text(cls, text: bytes) -> StoredTask:
        """From the form of `records/task_text.lua`."""
        queue, owner, lane, due, _, deadline, cost, tries, flags, item, task_id, name, payload = (
            text.split(b" ", 12)
        )
        tenant, member = parse_owner(owner)
        return cls(
            unescape(queue),
            tenant,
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
            int(flags) >= _REDELIVERED,
            member=member,
        )


def parse_all(words: list[bytes]) -> list[StoredTask]:
    """From a reply that has a ref, a record and an overflow for each task."""
    return [StoredTask.parse(*words[at : at + 3]) for at in range(0, len(words), 3)]
