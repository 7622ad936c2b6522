"""What a tenant's tasks wait for, from the lanes and strands that `describe.lua` gives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from fairqueue._broker.names import Copy, unescape
from fairqueue._broker.records import Record
from fairqueue._broker.stats import MemberStats, Wait


def _lanes(tenant: Record) -> dict[str, dict[str, int]]:
    return dict(tenant["lanes"] or {})


def _strands(tenant: Record, lane: str) -> list[dict[str, Any]]:
    return [strand for strand in tenant["strands"] or () if strand["lane"] == lane]


def _cause(lane: str) -> str:
    """Empty for a lane whose tasks can start."""
    return lane.partition(":")[2]


def _is_held(lane: str) -> bool:
    return lane.startswith("h:")


def _woken(tenant: Record, now_ms: int) -> list[dict[str, Any]]:
    """Strands whose hold has ended. They stay in their lane for as long as there is no worker."""
    held = _strands(tenant, "h:resource")
    return [strand for strand in held if strand.get("wakes_at", now_ms + 1) <= now_ms]


def woken_tasks(tenant: Record, now_ms: int) -> int:
    return sum(strand["size"] for strand in _woken(tenant, now_ms))


def held_tasks(tenant: Record, now_ms: int) -> int:
    held = sum(lane["size"] for name, lane in _lanes(tenant).items() if _is_held(name))
    return held - woken_tasks(tenant, now_ms)


def due_times(tenant: Record, now_ms: int) -> list[int]:
    """Since when the head of each lane waits. Held work has no age."""
    heads = [lane["due"] for name, lane in _lanes(tenant).items() if not _is_held(name)]
    return heads + [strand["wakes_at"] for strand in _woken(tenant, now_ms)]


def needed_copies(tenant: Record) -> list[Copy]:
    """Those that its first strands name. In layout 1 a lane's own name has its resources."""
    names = [lane for lane in _lanes(tenant) if lane[0].isdigit() and not lane.endswith("*")]
    names += [one["name"] for one in tenant["strands"] or () if one["name"][0].isdigit()]
    lists = (name[1:].lstrip("!").partition("/")[0] for name in names)
    parts = {part for listed in lists for part in listed.split("+") if part}
    return [Copy.parse(part) for part in sorted(parts)]


def is_late_by_its_own_keys(tenant: Record, late_from_ms: int) -> bool:
    """Whether it has work that was due by then, and all of that waits for keys."""
    late = [
        name
        for name, lane in _lanes(tenant).items()
        if not _is_held(name) and lane["due"] <= late_from_ms
    ]
    at_resources = (one for one in _strands(tenant, "w:resource") if one["due"] <= late_from_ms)
    return (
        bool(late)
        and all(map(_cause, late))
        and all("=" in strand.get("at", "") for strand in at_resources)
    )


def _subject(strand: dict[str, Any], now_ms: int) -> tuple[tuple[str, object], ...]:
    """The fields of a `Wait` that say what the strand waits for."""
    lane, name = strand["lane"], strand["name"]
    if _cause(lane) == "resource":
        is_held = _is_held(lane) and strand.get("wakes_at", now_ms + 1) > now_ms
        return *Copy.parse(strand["at"])._asdict().items(), ("held", is_held)
    ahead = "retrying" if strand.get("was_put_off") else "waiting" if _is_held(lane) else "running"
    task, _, key = name[1:].rpartition("=")
    return ("task", unescape(task) or None), ("key", unescape(key)), ("ahead", ahead)


def members(tenant: Record, now_ms: int, *, is_held: bool) -> list[MemberStats]:
    """`is_held` says that all of the tenant's work is, so that none of it has an age."""

    def age(member: dict[str, Any]) -> float:
        since_ms = max(member["due"], tenant["since"])
        return 0 if is_held or member["is_held"] else float(max(0, now_ms - since_ms) / 1000)

    return [
        MemberStats(
            name=unescape(member["name"]),
            queued=member["queued"],
            running=member["running"],
            oldest_age=age(member),
            at_max_running=member["is_held"],
        )
        for member in tenant["members"] or ()
    ]


def _in_lane(tenant: Record, lane: str, now_ms: int) -> Iterator[Wait]:
    sizes: Counter[tuple[tuple[str, object], ...]] = Counter()
    for strand in _strands(tenant, lane):
        if strand["size"]:  # Or Redis has evicted its record.
            sizes[_subject(strand, now_ms)] += strand["size"]
    for member in tenant["members"] or ():
        if member["is_held"] and _cause(lane) == "member":
            sizes[(("member", unescape(member["name"])),)] = member["queued"]
    sizes[()] = _lanes(tenant)[lane]["size"] - sizes.total()
    for subject, tasks in (+sizes).items():
        fields = {"cause": _cause(lane), "tasks": tasks, "held": _is_held(lane)}
        yield Wait.model_validate(fields | dict(subject))


def of_tenant(tenant: Record, scheduled: int, now_ms: int) -> list[Wait]:
    """`scheduled` leaves out the tasks that are due, though no worker has moved them yet."""
    lanes = sorted(filter(_cause, _lanes(tenant)), reverse=True)
    found = [wait for lane in lanes for wait in _in_lane(tenant, lane, now_ms)]
    for cause in ("pushback", "debounce"):
        if tasks := min(tenant[cause], scheduled):
            found.append(Wait(cause=cause, tasks=tasks))
            scheduled -= tasks
    return found
