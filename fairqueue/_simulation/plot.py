"""A simulation's picture. It needs matplotlib."""

from __future__ import annotations

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from fairqueue._simulation.results import Figures, KeptSlots, Run, Simulation
from fairqueue._simulation.tables import (
    change_title,
    count,
    duration,
    group_titles,
    member_titles,
    shown_groups,
)

_COLOURS = ("#999999", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00")
_TICKS = {0.001: "1ms", 0.01: "10ms", 0.1: "100ms", 1: "1s", 10: "10s", 60: "1m", 600: "10m"} | {
    3600: "1h",
    21600: "6h",
    86400: "1d",
    864000: "10d",
    8640000: "100d",
}
_WITHOUT_KEPT_SLOTS = "#333333"
_NAMED_TENANTS = 12


def _literal(name: str) -> str:
    """The name, in a form that matplotlib does not read as mathematics."""
    shown = "".join(char if char.isprintable() else "?" for char in name)
    return (shown if len(shown) <= 24 else f"{shown[:23]}…").replace("$", r"\$")


def _draw_bars(
    axes: Axes, rows: list[tuple[str, list[Figures]]], colours: list[str], figure: str = "p99"
) -> None:
    """Each row has a bar for each colour, which is that figure of the waits."""
    height = 0.8 / len(colours)
    for place, colour in enumerate(colours):
        waits = [figures[place].wait for _, figures in rows]
        bars = axes.barh(
            [row - 0.4 + height * (place + 0.5) for row in range(len(rows))],
            [getattr(wait, figure) if wait else 0 for wait in waits],
            height,
            color=colour,
        )
        labels = [duration(getattr(wait, figure)) if wait else "none ran" for wait in waits]
        axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set_yticks(range(len(rows)), [title for title, _ in rows])
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlim(left=0)
    axes.set_xticks([])
    axes.spines["bottom"].set_visible(False)


def _colours(runs: list[Run]) -> list[str]:
    return [_COLOURS[place % len(_COLOURS)] for place in range(len(runs))]


def _draw_tails(axes: Axes, simulation: Simulation) -> None:
    runs, tenants = simulation.runs, list(simulation.runs[0].tenants)
    if len(tenants) <= _NAMED_TENANTS:
        rows = [(_literal(t), [run.tenants[t] for run in runs]) for t in tenants]
    else:
        titles = group_titles(simulation)
        rows = [(titles[g], [run.groups[g] for run in runs]) for g in ("heavy", "light", "all")]
    _draw_bars(axes, rows, _colours(runs))
    axes.set_title("99th-percentile wait")


def _draw_members(axes: Axes, runs: list[Run]) -> None:
    of_runs = [run.members for run in runs if run.members]
    titles = member_titles(of_runs[0]).items()
    rows = [(title, [members.groups[group] for members in of_runs]) for group, title in titles]
    _draw_bars(axes, rows, _colours(runs))
    axes.set_title("99th-percentile wait of members:\neach tenant's busiest, and the others")


def _draw_kept_slots(axes: Axes, run: Run, kept: KeptSlots, colour: str) -> None:
    groups = shown_groups(kept)
    rows = [(_literal(change_title(g, len(kept.groups))), [g.before, g.after]) for g in groups]
    _draw_bars(axes, rows, [_WITHOUT_KEPT_SLOTS, colour], "mean")
    axes.set_title(
        f"Mean wait when {_literal(run.name)} keeps {count(kept.slots, 'slot')}\n"
        f"idle while work waited: {kept.idle_before.share:.1%} → {run.idle.share:.1%} of slot time"
    )


def _draw_tenants(axes: Axes, simulation: Simulation) -> None:
    runs = simulation.runs
    is_few = len(runs[0].tenants) <= _NAMED_TENANTS
    means = [own.wait.mean for run in runs for own in run.tenants.values() if own.wait]
    # Linear near zero, so that a tenant that never waits has a place.
    floor_s = max((tick for tick in _TICKS if tick <= max(means, default=0) / 500), default=0.001)
    for place, run in enumerate(runs):
        points = [(rank, f.wait.mean) for rank, f in enumerate(run.tenants.values(), 1) if f.wait]
        axes.scatter(
            [rank for rank, _ in points],
            [mean for _, mean in points],
            s=(90 if is_few else 20) / (1 + place / 2),
            color=_COLOURS[place % len(_COLOURS)],
            clip_on=False,
            zorder=3,
        )
    axes.set_yscale("symlog", linthresh=floor_s, linscale=0.5)
    axes.set_ylim(0, max([*means, floor_s]) * 2)
    axes.yaxis.set_major_locator(FixedLocator([0, *(tick for tick in _TICKS if tick >= floor_s)]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _TICKS.get(value, "0")))
    axes.yaxis.set_minor_locator(NullLocator())
    if is_few:
        names = [_literal(tenant) for tenant in runs[0].tenants]
        axes.set_xticks(range(1, len(names) + 1), names, rotation=30, ha="right")
    axes.grid(axis="y", alpha=0.3)
    axes.set(title="Mean wait of each tenant", xlabel="tenants, from the most work to the least")


def draw(simulation: Simulation, path: Path) -> None:
    runs, colours = simulation.runs, _colours(simulation.runs)
    keeping = [(r, r.kept, colour) for r, colour in zip(runs, colours, strict=True) if r.kept]
    # Below the tenants, two to a row.
    more = len(keeping) + bool(runs[0].members)
    heights = [5] + [3] * math.ceil(more / 2)
    figure = Figure(figsize=(11, sum(heights)), dpi=110, layout="constrained")
    grid = figure.add_gridspec(len(heights), 2, width_ratios=(2, 3), height_ratios=heights)
    panels = (figure.add_subplot(grid[place]) for place in range(2 + more))
    _draw_tails(next(panels), simulation)
    _draw_tenants(next(panels), simulation)
    if runs[0].members:
        _draw_members(next(panels), runs)
    for run, kept, colour in keeping:
        _draw_kept_slots(next(panels), run, kept, colour)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{count(simulation.tasks, 'task')} on {count(runs[0].slots, 'slot')}")
    names = [_literal(run.name) for run in runs]
    if keeping:
        names, colours = [*names, "without its kept slots"], [*colours, _WITHOUT_KEPT_SLOTS]
    patches = [Patch(color=colour) for colour in colours]
    figure.legend(patches, names, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)
