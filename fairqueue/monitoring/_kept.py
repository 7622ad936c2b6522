"""Kept slots, in words."""

from __future__ import annotations

from fairqueue._broker.stats import QueueStats, Reservation, Stats
from fairqueue.monitoring._words import counted, listed


def _for_whom(one: Reservation, queue_name: str) -> str:
    whom = "newcomers (headroom)" if one.kind == "headroom" else f"{one.kind} {one.name!r}"
    return whom if one.queue == queue_name else f"{whom} in queue {one.queue!r}"


def idle_slots(name: str, queue: QueueStats) -> str:
    """For a queue that has `kept_idle_slots`."""
    idle, wanting = queue.kept_idle_slots, [one for one in queue.reservations if one.wanted]
    reserved = [one for one in wanting if one.kind != "headroom"]
    note = ""
    if reserved and reserved != wanting and idle < sum(one.wanted for one in wanting):
        note = ". Reservations go before headroom"
        if idle <= sum(one.wanted for one in reserved):
            wanting, note = reserved, f"{note}, so none is left for newcomers"
    whom = listed(f"{one.wanted:,} for {_for_whom(one, name)}" for one in wanting)
    joint = ", toward" if idle < sum(one.wanted for one in wanting) else ":"
    return f"{counted(idle, 'slot')} {'is' if idle == 1 else 'are'} kept free{joint} {whom}{note}"


def summary(name: str, queue: QueueStats) -> str | None:
    """What the queue itself keeps."""
    own = listed(
        f"{one.slots:,} for {_for_whom(one, name)}"
        + (f" ({one.running:,} running)" if one.running and one.kind != "headroom" else "")
        for one in queue.reservations
        if one.queue == name
    )
    if not own:
        is_kept_back = queue.kept_idle_slots and queue.queued > queue.held
        return f"On the workers of {name}, {idle_slots(name, queue)}" if is_kept_back else None
    idle = f"; {queue.kept_idle_slots:,} idle for that now" if queue.kept_idle_slots else ""
    return f"Slots kept in {name}: {own}{idle}"


def misfits(stats: Stats) -> list[str]:
    """A message for each queue whose reservations do not fit its live slots."""
    messages = []
    for name, queue in stats.queues.items():
        if missing := queue.missing_slots:
            kept = queue.slots + missing - 1
            others = f" ({kept:,} with its workers' other queues)" * (kept > queue.kept_slots)
            messages.append(
                f"The reservations of queue {name!r} do not fit: it keeps {queue.kept_slots:,}"
                f"{others} of {counted(queue.slots, 'live slot')}, and everyone else always gets "
                f"one. Add {counted(missing, 'slot')}, or keep fewer."
            )
    return messages
