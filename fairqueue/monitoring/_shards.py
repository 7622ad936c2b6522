"""A Cluster's shards, in words."""

from __future__ import annotations

from collections.abc import Container, Sequence

from fairqueue._broker.asking import ShardsDownError, name_shards
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import Copy
from fairqueue._broker.stats import QueueStats, Stats
from fairqueue.monitoring._obstacles import name_of
from fairqueue.monitoring._words import counted


def store(stats: Stats) -> str | None:
    return f"The store is a Cluster of {counted(stats.shards, 'shard')}." if stats.shards else None


def outage(shards: int, down: Sequence[int]) -> str | None:
    if not down:
        return None
    verb, whose = ("do", "Their") if down[1:] else ("does", "Its")
    return (
        f"{name_shards(down).capitalize()} of {shards} {verb} not answer. {whose} tenants "
        "and resources wait, and are left out of these figures."
    )


def lost_copy(broker: Broker, copy: Copy, down: Container[int]) -> str | None:
    """Words that follow "waiting for", if the copy's shard is down."""
    number = broker.home_of(copy.name).number
    return f"{name_of(copy)}, whose shard {number} does not answer." if number in down else None


def half_paused(name: str, queue: QueueStats) -> str:
    """For a queue that has `paused_shards`."""
    return (
        f"Queue {name!r} is paused on {name_shards(queue.paused_shards)} only, since a pause or a "
        "resume did not reach every shard. Pause or resume it again."
    )


def half_pauses(stats: Stats) -> list[str]:
    return [half_paused(name, queue) for name, queue in stats.queues.items() if queue.paused_shards]


def require_tenant(broker: Broker, stats: Stats, tenant: str) -> None:
    """A tenant that the stats could not read must not pass for one that has no work."""
    if (number := broker.of_tenant(tenant).number) in stats.shards_down:
        raise ShardsDownError(f"shard {number}, which has tenant {tenant!r}, did not answer")
