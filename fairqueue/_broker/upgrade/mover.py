"""Moves layout 1's work into layout 2 in bounded steps, for as long as any appears."""

from __future__ import annotations

from collections.abc import Sequence

from fairqueue._broker import leasing
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape, unescape

# A worker's thread has other duties, so one step takes no more calls than this for a queue.
_MOST_CALLS = 50
_QUEUES_A_CALL = 40


def old_key(broker: Broker, *parts: str) -> str:
    return broker.keys.shared + ":".join(parts)


def old_queue_names(broker: Broker) -> list[str]:
    if broker.is_sharded:  # Layout 1 never ran on a Cluster.
        return []
    return list(map(unescape, broker.read(("SMEMBERS", old_key(broker, "queues")))[1]))


def _apply_revokes(broker: Broker) -> None:
    cursor = b"0"
    while cursor := broker.run("upgrade_revokes", cursor):
        pass


def _let_batches_in(broker: Broker, cancelled_queue: str = "", tenant: str = "") -> int:
    moved, cursor = 0, b"0"
    while cursor:
        count, cursor = broker.run("upgrade_batches", cursor, cancelled_queue, tenant)
        moved += count
    return moved


class Mover:
    """One worker's part in it. One thread at a time may use it."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._cursors: dict[str, bytes] = {}
        # How many overrides layout 1 had changed when this worker last applied them.
        self._old_overrides = 0

    def begin(self, queues: Sequence[str]) -> None:
        """Before the worker's first fetch, so that old pauses and revokes hold from the start."""
        if not self._broker.is_sharded:
            self._broker.run("upgrade_resources")
            self.step(queues, most_calls=1)

    def step(self, queues: Sequence[str], most_calls: int = _MOST_CALLS) -> bool:
        """Returns whether it found work."""
        if (broker := self._broker).is_sharded:
            return False
        revokes, changes, own_changes = broker.client.command(
            "HMGET", broker.keys.meta, "revokes", "overrides", "2:overrides"
        )
        if revokes == b"1":
            _apply_revokes(broker)
        if (old_overrides := int(changes or 0) - int(own_changes or 0)) != self._old_overrides:
            leasing.recheck(broker, queues, reason=f"override {old_overrides}")
            self._old_overrides = old_overrides
        if not broker.client.command("EXISTS", old_key(broker, "queues")):
            return False
        moved = broker.run("upgrade_leases") + _let_batches_in(broker)
        for queue in set(queues).intersection(old_queue_names(broker)):
            cursor = self._cursors.pop(queue, b"0")
            for _ in range(most_calls):
                count, cursor = broker.run("upgrade_queue", escape(queue), cursor)
                moved += count
                if not cursor:
                    break
            else:
                self._cursors[queue] = cursor
        return bool(moved or self._cursors)


def move_queue(broker: Broker, queue: str) -> bool:
    """Moves all that waits in the queue now, for a command that acts on layout 2 alone.

    Returns whether there was anything.
    """
    if queue not in old_queue_names(broker):
        return False
    _apply_revokes(broker)
    moved, cursor = _let_batches_in(broker), b"0"
    while cursor:
        count, cursor = broker.run("upgrade_queue", escape(queue), cursor)
        moved += count
    return bool(moved)


def cancel_batches(broker: Broker, queue: str, tenant: str | None) -> int:
    """For a purge. Returns how many tasks that revoked."""
    if queue not in old_queue_names(broker):
        return 0
    return _let_batches_in(broker, escape(queue), escape(tenant or ""))


def pause_queue(broker: Broker, queue: str, paused: bool) -> None:
    if not broker.is_sharded:
        broker.run("upgrade_pause", escape(queue), int(paused))


def apply_override(broker: Broker, tenant: str) -> None:
    queues = list(map(escape, old_queue_names(broker)))
    for start in range(0, len(queues), _QUEUES_A_CALL):
        broker.run("upgrade_override", escape(tenant), *queues[start : start + _QUEUES_A_CALL])
