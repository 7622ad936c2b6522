"""Draws the broker's state for `status` and `top`, within 80 columns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from fairqueue._broker.stats import (
    LAST_PRODUCER,
    RECENT_MINUTES,
    CopyStats,
    QueueStats,
    ResourceStats,
    Stats,
    TenantStats,
)
from fairqueue._policy.units import Rate
from fairqueue.monitoring import _kept, _shards
from fairqueue.monitoring._lateness import findings, lacks_worker
from fairqueue.monitoring._shares import Shares, weighted_shares
from fairqueue.monitoring._words import counted, printable, span

_PRODUCERS_LAPSE = (
    " A last producer counts for a minute after it sent, so after an ordinary edit this passes "
    "within a minute."
)
_STYLES = {"page": "bold red", "ticket": "yellow", "ok": "yellow"}
_NAME_WIDTH = 48
# For a row's name, the seconds in the period of its "rate" and of its "tokens".
Periods = Mapping[str, Mapping[str, float]]


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def plain(text: str, style: str = "") -> Text:
    """Text that neither rich nor the terminal interprets."""
    return Text(printable(text), style)


def table(headings: str, rows: Iterable[Sequence[object]], words: Sequence[int] = (0,)) -> Table:
    """Columns hold figures, which are never cut, except for those in `words`, which fold."""
    made = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="bold")
    for at, heading in enumerate(headings.split()):
        if at in words:
            made.add_column(heading, overflow="fold")
        else:
            made.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else plain(str(cell)) for cell in row))
    return made


def _count(count: int) -> str:
    return f"{count:,}" if count < 10**6 else f"{count / 10**6:.{1 if count < 10**8 else 0}f}M"


def _age(age: float, is_late: bool) -> Text:
    return Text(span(age) if age else "-", "bold red" if is_late else "")


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _queue_state(queue: QueueStats) -> Text:
    if lacks_worker(queue):
        return Text("NO WORKER", "bold red")
    if queue.late:
        style = "yellow" if queue.late == "one_tenant" else "bold red"
        return Text("STALLED" if queue.late == "stalled" else "LATE", style)
    if queue.paused or queue.shed_level:
        return Text("paused" if queue.paused else f"shed {queue.shed_level}", "yellow")
    return Text("ok", "green")


def _queues(stats: Stats) -> Table:
    rows = (
        (
            name,
            _age(queue.oldest_age, bool(queue.late)),
            *map(_count, (queue.queued, queue.held, queue.scheduled)),
            f"{queue.running}/{queue.slots}",
            *map(_count, (queue.workers, queue.recent_served, queue.recent_refused)),
            _queue_state(queue),
        )
        for name, queue in stats.queues.items()
    )
    return table("QUEUE AGE QUEUED HELD SCHED RUN WORKERS SERVED REFUSED STATE", rows)


def _tenant_state(tenant: TenantStats) -> str:
    if tenant.held_by:
        return "paused" if tenant.held_by == "pause" else "held"
    if tenant.shed_level:
        return f"shed {tenant.shed_level}"
    if tenant.at_max_running and tenant.queued:
        return "capped"
    if tenant.queued and tenant.held == tenant.queued:
        return "held"
    by_cause = Counter[str]()
    if tenant.kept_back and (ready := tenant.queued - sum(it.tasks for it in tenant.waits)) > 0:
        by_cause["kept"] = ready
    for wait in tenant.waits:
        by_cause[wait.cause] += wait.tasks
    return max(by_cause, key=by_cause.__getitem__, default="")


def _shortened(name: str) -> str:
    return name if len(name) <= _NAME_WIDTH else f"{name[:_NAME_WIDTH]}..."


def _tenants(name: str, queue: QueueStats, shares: Shares, most: int) -> Iterator[RenderableType]:
    fair, shown = weighted_shares(queue), _worth_showing(queue, most)
    rows = (
        (
            _shortened(tenant_id),
            _age(tenant.oldest_age, tenant.late),
            *map(_count, (tenant.queued, tenant.running)),
            f"{tenant.weight:g}",
            *(_percent(share.get(tenant_id)) for share in (fair, shares)),
            *map(_count, (tenant.recent_served, tenant.recent_refused)),
            _tenant_state(tenant),
        )
        for tenant_id, tenant in queue.tenants.items()
        if tenant_id in shown
    )
    total = max(queue.tenant_count, len(queue.tenants))
    part = f" ({len(shown)} of {total:,})" if total > len(shown) else ""
    yield plain(f"Tenants of {name}{part}", "bold cyan")
    yield table("TENANT AGE QUEUED RUN WEIGHT FAIR SHARE SERVED REFUSED STATE", rows)
    teams = [
        f"{_shortened(tenant_id)} {tenant.member_count:,}"
        for tenant_id, tenant in queue.tenants.items()
        if tenant_id in shown and tenant.member_count > 1 and tenant.queued > tenant.held
    ]
    if teams:
        yield plain(f"Members that split their tenant's share: {', '.join(teams)}")


def _worth_showing(queue: QueueStats, most: int) -> set[str]:
    """The late and the oldest, with room kept for the busiest, most refused and most held."""
    tenants, leaders = queue.tenants, []
    for figure in ("recent_seconds", "recent_refused", "held"):
        values = {name: getattr(tenant, figure) for name, tenant in tenants.items()}
        ranked = sorted(values, key=values.__getitem__, reverse=True)
        leaders += [name for name in ranked[: most // 5] if values[name]]
    worst = [name for name in tenants if name == queue.worst_tenant]
    return set(list(dict.fromkeys([*worst, *leaders, *tenants]))[:most])


def _limit(copy: CopyStats) -> str:
    is_by_key = copy.limit and isinstance(copy, ResourceStats) and copy.busy_keys
    return f"{copy.limit or '-'}{'/key' if is_by_key else ''}"


def _tokens(per_second: float | None) -> str:
    if not per_second:
        return "-"
    per_minute = float(f"{per_second * 60:.3g}")
    size, unit = (1e6, "M") if per_minute >= 1e6 else (1e3, "k") if per_minute >= 1e3 else (1, "")
    return f"{per_minute / size:g}{unit}/min"


def _pace(copy: CopyStats, setting: str, periods: Mapping[str, float]) -> str:
    per_second = copy.rate if setting == "rate" else copy.tokens
    if per_second and (period_s := periods.get(setting)):
        return str(Rate(round(per_second * period_s, 2), period_s))
    return f"{per_second:.3g}/s" if per_second and setting == "rate" else _tokens(per_second)


def copies(
    heading: str, found: Mapping[str, CopyStats], periods: Periods | None, **more: Sequence[int]
) -> Table:
    """`more` has further columns. Those, and others that few need, are left out if empty."""
    periods = periods or {}
    counts = {**more, "HELD": [copy.held_tenants for copy in found.values()]}
    columns = {name: list(map(_count, column)) for name, column in counts.items() if any(column)}
    if any(copy.tokens for copy in found.values()):
        tokens = [_pace(copy, "tokens", periods.get(name, {})) for name, copy in found.items()]
        columns = {"TOKENS": tokens} | columns
    rows = (
        (
            name,
            str(copy.in_use),
            _limit(copy),
            _pace(copy, "rate", periods.get(name, {})),
            str(copy.waiting_callers),
            span(copy.pushed_back_for) if copy.pushed_back_for else "-",
            Text(copy.breaker, "" if copy.breaker == "closed" else "bold red"),
            *rest,
        )
        for (name, copy), *rest in zip(found.items(), *columns.values(), strict=True)
    )
    return table(f"{heading} USED LIMIT RATE WAITING PUSHBACK BREAKER {' '.join(columns)}", rows)


def resources(found: Mapping[str, ResourceStats], periods: Periods | None = None) -> Table:
    busy, stopped = [r.busy_keys for r in found.values()], [r.stopped_keys for r in found.values()]
    return copies("RESOURCE", found, periods, KEYS=busy, STOPPED=stopped)


def _waiting(stats: Stats) -> Iterator[Text]:
    for name, queue in stats.queues.items():
        if parts := [f"{cause} {count:,}" for cause, count in queue.waiting.items() if count]:
            yield plain(f"Waiting in {name} for: {', '.join(parts)}")
        if kept := _kept.summary(name, queue):
            yield plain(kept)
        if queue.never_late_tenants:
            tenants = counted(queue.never_late_tenants, "waiting tenant")
            yield plain(f'Never late in {name}: {tenants} whose alert_age is "never"')


def warnings(stats: Stats, stock: dict[str, int]) -> Iterator[Text]:
    if outage := _shards.outage(stats.shards, stats.shards_down):
        yield plain(f"! {outage}", _STYLES["page"])
    for finding in findings(stats, stock):
        queue = stats.queues[finding.queue]
        if queue.late or lacks_worker(queue) or (stock.get(finding.queue) and not queue.workers):
            yield plain(f"! {finding.message}", _STYLES[finding.severity])
        if queue.workers and (behind := stock.get(finding.queue)):
            tasks = counted(behind, "task")
            yield plain(f"! Queue {finding.queue!r} has {tasks} more on the broker.", "yellow")
    for message in (*_shards.half_pauses(stats), *_kept.misfits(stats)):
        yield plain(f"! {message}", "yellow")
    if stats.dead:
        dead = counted(stats.dead, "dead task")
        yield plain(
            f"! There {'is' if stats.dead == 1 else 'are'} {dead}: see `fairqueue dead list`.",
            "yellow",
        )
    if len(stats.policies) > 1:
        sides = (
            f"{policy} ({', '.join(users[:3])}{f' and {len(users) - 3} more' if users[3:] else ''})"
            for policy, users in stats.policies.items()
        )
        users = (user for side in stats.policies.values() for user in side)
        note = _PRODUCERS_LAPSE if any(user.startswith(LAST_PRODUCER) for user in users) else ""
        yield plain(f"! Processes disagree on the policy: {'; '.join(sides)}.{note}", "yellow")


def totals(stats: Stats) -> Iterator[Text]:
    for name, queue in stats.queues.items():
        kinds = {"Refused": queue.totals.refused, "Passed by dry_run": queue.totals.would_refuse}
        for title, counts in kinds.items():
            if counts:
                parts = ", ".join(f"{reason} {count:,}" for reason, count in counts.items())
                yield plain(f"{title} in {name}, ever: {parts}")
        if queue.totals.merged:
            yield plain(f"Merged in {name}, ever: {counted(queue.totals.merged, 'call')}")


def overview(stats: Stats, shares: Mapping[str, Shares], most: int) -> Iterator[RenderableType]:
    """Tenants are listed for the queues that are in `shares`."""
    yield _queues(stats)
    yield from _waiting(stats)
    if stats.resources:
        yield from ("", resources(stats.resources))
    for name, queue in stats.queues.items():
        if queue.tenants and most and name in shares:
            yield ""
            yield from _tenants(name, queue, shares[name], most)


def legend(share_window: str | None = None) -> Text:
    recent = f"cover the last {RECENT_MINUTES} minutes"
    if share_window:
        return Text(f"SERVED and REFUSED {recent}, SHARE {share_window}. FAIR is by weight.", "dim")
    return Text(f"SERVED, REFUSED and SHARE {recent}. FAIR is the share by weight.", "dim")
