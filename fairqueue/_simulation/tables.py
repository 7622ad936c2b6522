"""A simulation's figures, for a terminal."""

from __future__ import annotations

from collections.abc import Callable

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from fairqueue._simulation.figures import Figures, Run, Simulation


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


def tabulate(simulation: Simulation, top: int, printable: Callable[[str], str]) -> Group:
    runs, tenants = simulation.runs, list(simulation.runs[0].tenants)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    table.add_column("tenant", overflow="fold")
    table.add_column("under", overflow="fold")
    for heading in ("ran", "refused", "expired", "wait\np50", "wait\np95", "wait\np99", "share"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("cont.\nshare", justify="right", no_wrap=True)

    def add(title: Text, figures: list[Figures]) -> None:
        for place, (run, own) in enumerate(zip(runs, figures, strict=True)):
            names = ("" if place else title, Text(printable(run.name)))
            table.add_row(*names, *_cells(own), style=None if place else "dim")

    for tenant in tenants[:top]:
        add(Text(printable(tenant)), [run.tenants[tenant] for run in runs])
    table.add_section()
    titles = group_titles(simulation)
    for group in ("heavy", "light", "all") if len(tenants) > top else ("all",):
        add(Text(titles[group], "bold"), [run.groups[group] for run in runs])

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
