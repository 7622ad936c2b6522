"""What the sender of a task has decided about it, and how that becomes an arrival."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import compression, serialization

from fairqueue._broker.tasks import NO_ITEM, NewTask
from fairqueue._transport import envelope
from fairqueue._transport.envelope import TERMS, Message


def decode_body(message: Message, accept: Any = None) -> Any:
    body = message["body"]
    if method := message["headers"].get("compression"):
        body = compression.decompress(body, method)
    return serialization.loads(
        body, message["content-type"], message["content-encoding"], accept=accept
    )


def _on_clock(moment: str | datetime | None, now_s: float) -> int:
    """A time by this machine's calendar, as milliseconds on the broker's (maybe virtual) clock."""
    if not moment:
        return 0
    at_s = maybe_make_aware(maybe_iso8601(moment), timezone.utc).timestamp()
    return max(1, min(10**14 - 1, round((at_s - time.time() + now_s) * 1000)))


@dataclass(slots=True)
class Ticket:
    task_id: str
    name: str
    tenant: str
    cost: float = 1
    importance: int = 1
    gate: str = ""
    deadline_ms: int = 0
    inherited_ms: int = 0
    # Work that has started is charged, and never refused.
    started: bool = False
    # Terms that only workers read: "pinned" and "item".
    carried: dict[str, Any] = field(default_factory=dict)

    def stock_terms(self) -> dict[str, Any]:
        """For a message that goes to a stock list, so that its children keep the tenant."""
        terms = self.carried | {"tenant": self.tenant, "cost": self.cost}
        return terms | {"deadline": self.earliest_deadline_ms}

    @property
    def earliest_deadline_ms(self) -> int:
        return min(filter(None, (self.deadline_ms, self.inherited_ms)), default=0)

    def arrival(self, message: Message, queue: str, priority: int, now_s: float) -> NewTask:
        # Protocol 1 keeps its times in the body.
        timing = message["headers"] if "task" in message["headers"] else decode_body(message)
        expires_ms = _on_clock(timing.get("expires"), now_s)
        # The broker drops a task at `expires` too, but later steps inherit only a deadline.
        carried = (
            self.carried | {"deadline": self.earliest_deadline_ms} if expires_ms else self.carried
        )
        if carried:
            message["properties"][TERMS] = carried
        else:
            message["properties"].pop(TERMS, None)
        return NewTask(
            queue,
            self.tenant,
            self.task_id,
            self.name,
            envelope.pack(message, self.task_id, self.name, queue),
            priority,
            self.gate,
            self.cost,
            self.importance,
            _on_clock(timing.get("eta"), now_s),
            min(expires_ms or self.deadline_ms, self.deadline_ms or expires_ms),
            self.inherited_ms,
            self.carried["item"]["place"] if "item" in self.carried else NO_ITEM,
        )
