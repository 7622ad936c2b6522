"""A worker's calls for tasks that ended in the broker, and that it must tell the backend of."""

from __future__ import annotations

from typing import NamedTuple

from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape, unescape
from fairqueue._broker.tasks import StoredTask


class Report(NamedTuple):
    # "expired", "revoked", "lapsed", "dead", "undecodable", or "then" for a fan-out's callback.
    kind: str
    # For "then", the run's id.
    name: str
    # None for "then", or if Redis has evicted the task.
    task: StoredTask | None


def take(
    broker: Broker, queue: str, lease: str, finished: str = "", *, more: bool = True
) -> list[Report]:
    """Ends the `finished` lease on reports, and takes more of them under a new one."""
    words = broker.run("take_reports", escape(queue), lease, finished, int(more))
    rows = (words[at : at + 4] for at in range(0, len(words), 4))
    return [
        Report(kind.decode(), ref.decode(), StoredTask.parse(ref, record, rest) if record else None)
        for kind, ref, record, rest in rows
    ]


def renew(broker: Broker, queue: str, lease: str, left: int) -> bool:
    """Keeps the lease on its last `left` reports. Returns False if another worker has them now."""
    return bool(broker.run("renew_reports", escape(queue), lease, left))


def next_task_name(broker: Broker, queue: str) -> str:
    """Of the task that would be reported next, or else empty."""
    return unescape(broker.run("next_report", escape(queue)))
