"""A simulation's figures, for a terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from fairqueue._simulation.results import Change, Figures, KeptSlots, Members, Run, Simulation

Printable = Callable[[str], str]
_NAMED_RESERVATIONS = 5
_HEADINGS = ("ran", "refused", "expired", "wait\np50", "wait\np95", "wait\np99")


def duration(seconds: float) -> str:
    for unit, size_s, from_s in (("d", 86400, 172800), ("h", 3600, 3600), ("m", 60, 100)):
        if seconds >= from_s:
            return f"{seconds / size_s:.1f}{unit}"
    if seconds >= 1:
        return f"{seconds:.1f}s"
    return f"{seconds * 1000:.0f}ms" if seconds else "0"


def count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def group_titles(simulation: Simulation) -> dict[str, str]:
    total, heavy = len(simulation.runs[0].tenants), len(simulation.heavy_tenants)
    return {
        "all": f"all {total:,}",
        "heavy": f"{heavy:,} heavy",
        "light": f"{total - heavy:,} light",
    }


def _cells(figures: Figures) -> list[str]:
    wait, contended = figures.wait, figures.contended_share
    return [
        *(f"{number:,}" for number in (figures.ran, figures.refused, figures.expired)),
        *(map(duration, (wait.p50, wait.p95, wait.p99)) if wait else "---"),
        f"{figures.share:.0%}",
        "-" if contended is None else f"{contended:.0%}",
    ]


def _shift(before: Run, after: Run) -> str:
    pairs = ((before.tenants[tenant].wait, own.wait) for tenant, own in after.tenants.items())
    changes = [new.mean - old.mean for old, new in pairs if old and new]
    fell, rose = sum(change < 0 for change in changes), sum(change > 0 for change in changes)
    return (
        f"From {before.name} to {after.name}, the mean wait falls for {count(fell, 'tenant')} "
        f"and rises for {rose:,}."
    )


def _table(names: Iterable[str], figures: Iterable[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    for heading in names:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _add_runs(table: Table, title: Text, names: list[str], figures: list[Figures]) -> None:
    for place, (name, own) in enumerate(zip(names, figures, strict=True)):
        cells = _cells(own)[: len(table.columns) - 2]
        table.add_row("" if place else title, Text(name), *cells, style=None if place else "dim")


def change_title(change: Change, groups: int) -> str:
    """For one of that many groups."""
    if change.kind == "others":
        return count(change.tenants, "other") if groups > 1 else f"all {change.tenants:,}"
    return f"{change.kind} {change.name}"


def shown_groups(kept: KeptSlots, top: int = 0) -> list[Change]:
    """The first few reservations, and the last group, which is everyone else if there is any."""
    return kept.groups[:-1][: max(top, _NAMED_RESERVATIONS)] + kept.groups[-1:]


def member_titles(members: Members) -> dict[str, str]:
    titles = {"busiest": f"{members.tenants:,} busiest"}
    others = members.count - members.tenants
    return titles | {"others": count(others, "other")} if others else titles


def _change_cells(change: Change) -> list[str]:
    def cells(own: Figures) -> list[str]:
        waits = map(duration, (own.wait.mean, own.wait.p99)) if own.wait else "--"
        return [*waits, f"{own.past_alert_age:,}", f"{own.tasks - own.ran:,}"]

    pairs = zip(cells(change.before), cells(change.after), strict=True)
    return [old if old == new else f"{old} -> {new}" for old, new in pairs]


def _kept_slots(run: Run, kept: KeptSlots, top: int, printable: Printable) -> Group:
    table = _table(["tenant"], ["mean wait", "wait p99", "past\nalert_age", "refused or\nexpired"])
    for group in shown_groups(kept, top):
        title = printable(change_title(group, len(kept.groups)))
        table.add_row(Text(title, "bold"), *_change_cells(group))
    for title, changes in (("gained", kept.gained), ("worse off", kept.worse_off)):
        table.add_section()
        table.add_row(Text(f"{len(changes):,} {title}", "bold"))
        for change in changes[:top]:
            table.add_row(Text(printable(f"  {change.name}")), *_change_cells(change))
    verb = "keeps" if kept.slots < run.slots else "asks for"
    heading = (
        f"\n{printable(run.name)} {verb} {kept.slots:,} of {count(run.slots, 'slot')}. "
        "Without kept slots -> with them:\n"
    )
    idle = " -> ".join(
        f"{duration(own.slot_seconds)} ({own.share:.1%})" for own in (kept.idle_before, run.idle)
    )
    ends = f"{duration(kept.makespan_before)} -> {duration(run.makespan)}"
    lines = f"Slot time idle while work waited: {idle}.", f"The last task ends after: {ends}."
    return Group(Text(heading), table, "", *map(Text, lines))


def _members(runs: list[Run], printable: Printable) -> Group:
    names = [printable(run.name) for run in runs]
    of_runs = [run.members for run in runs if run.members]
    first, table = of_runs[0], _table(["tenant / member", "under"], _HEADINGS)
    for place, own in enumerate(first.top):
        title = Text(printable(f"{own.tenant} / {own.member or '(no member)'}"))
        _add_runs(table, title, names, [members.top[place].figures for members in of_runs])
    table.add_section()
    for group, words in member_titles(first).items():
        _add_runs(table, Text(words, "bold"), names, [members.groups[group] for members in of_runs])
    lines = [
        f"From FIFO to {name}, the mean wait falls for {count(members.wait_falls, 'member')} "
        f"and rises for {members.wait_rises:,}."
        for name, members in zip(names[1:], of_runs[1:], strict=True)
    ]
    lines.append("The busiest member of a tenant is the one with the most work.")
    heading = f"\n{count(first.count, 'member')} in {count(first.tenants, 'tenant')}.\n"
    return Group(Text(heading), table, "", *map(Text, lines))


def tabulate(simulation: Simulation, top: int, printable: Printable) -> Group:
    runs = simulation.runs
    return Group(
        _tenants(simulation, top, printable),
        *([_members(runs, printable)] if runs[0].members else []),
        *(_kept_slots(run, run.kept, top, printable) for run in runs if run.kept),
    )


def _tenants(simulation: Simulation, top: int, printable: Printable) -> Group:
    runs, tenants = simulation.runs, list(simulation.runs[0].tenants)
    names = [printable(run.name) for run in runs]
    table = _table(["tenant", "under"], [*_HEADINGS, "share", "cont.\nshare"])
    for tenant in tenants[:top]:
        _add_runs(table, Text(printable(tenant)), names, [run.tenants[tenant] for run in runs])
    table.add_section()
    titles = group_titles(simulation)
    for group in ("heavy", "light", "all") if len(tenants) > top else ("all",):
        _add_runs(table, Text(titles[group], "bold"), names, [run.groups[group] for run in runs])

    lines = [_shift(runs[0], run) for run in runs[1:]] + [_shift(runs[1], r) for r in runs[2:]]
    lines.append("A contended share is of the worker time while two or more tenants waited.")
    if len(tenants) > top:
        lines.append("Heavy tenants bring half of the work. --top and --json show more tenants.")
    heading = (
        f"{count(simulation.tasks, 'task')} from {count(len(tenants), 'tenant')} over "
        f"{duration(simulation.span)}, on {count(runs[0].slots, 'slot')} "
        f"({runs[0].utilization:.0%} busy under FIFO).\n"
    )
    return Group(Text(heading), table, "", *(Text(printable(line)) for line in lines))
