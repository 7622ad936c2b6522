"""Turns the tasks' own records into the demo's table, and that into a picture."""

from __future__ import annotations

import io
import statistics
from collections import Counter
from typing import NamedTuple

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from fairqueue._demo.load import SLOTS, TASK_S, TENANTS
from fairqueue._demo.sides import Record

TITLES = ("stock Celery", "fairqueue")
# Rich's own template fetches a font from the web.
_SVG = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img">
<title>Each tenant's wait and share of worker time, on stock Celery and on fairqueue</title>
<style>
.{unique_id}-matrix, .{unique_id}-title {{
  font-family: ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace;
  font-size: {char_height}px;
}}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">
{backgrounds}
<g class="{unique_id}-matrix">{matrix}</g>
</g>
</svg>
"""


class Figures(NamedTuple):
    median_wait_s: float
    longest_wait_s: float
    share: float


def measure(records: list[Record]) -> dict[str, Figures]:
    """Shares cover the time in which every tenant had begun, and no batch was used up."""
    own = {tenant: [r for r in records if r.tenant == tenant.name] for tenant in TENANTS}
    begins = max(min(r.sent_at for r in mine) for mine in own.values())
    ends = min(max(r.started_at for r in own[tenant]) for tenant in TENANTS if not tenant.every_s)
    busy_s = {
        tenant: sum(max(0, min(r.ended_at, ends) - max(r.started_at, begins)) for r in mine)
        for tenant, mine in own.items()
    }
    figures = {}
    for tenant, mine in own.items():
        waits = [r.started_at - r.sent_at for r in mine]
        share = busy_s[tenant] / (sum(busy_s.values()) or 1)
        figures[tenant.name] = Figures(statistics.median(waits), max(waits), share)
    return figures


def compare(stock: list[Record], fair: list[Record]) -> Group:
    sides, counts = (measure(stock), measure(fair)), Counter(r.tenant for r in fair)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("tenant")
    table.add_column("weight", justify="right")
    table.add_column("sends")
    for title, style in zip(TITLES, ("yellow", "green"), strict=True):
        heading = f"{title:^22}\n{'median':>7}{'longest':>9}{'share':>6}\n{'wait':>7}{'wait':>9}"
        table.add_column(Text(heading, style), style=style, no_wrap=True)
    for tenant in TENANTS:
        pace = f"over {tenant.tasks * tenant.every_s:.1f} s" if tenant.every_s else "at once"
        cells = (
            f"{one.median_wait_s:5.2f} s{one.longest_wait_s:7.2f} s{one.share:6.0%}"
            for one in (side[tenant.name] for side in sides)
        )
        table.add_row(tenant.name, str(tenant.weight), f"{counts[tenant.name]} {pace}", *cells)
    before, after = (side["quiet"].median_wait_s for side in sides)
    stock_s, fair_s = (
        max(r.ended_at for r in side) - min(r.sent_at for r in side) for side in (stock, fair)
    )
    return Group(
        f"Three tenants share one worker with {SLOTS} slots. Each task takes {TASK_S:g} s.\n",
        table,
        Text(
            f"\nThe quiet tenant's median wait went from {before:.2f} s to {after:.2f} s.", "bold"
        ),
        f"All the work took {stock_s:.1f} s on stock Celery, and {fair_s:.1f} s on fairqueue.",
        "A share is of the worker's time while all three tenants had work.",
    )


def picture(comparison: Group) -> str:
    console = Console(file=io.StringIO(), record=True, width=80, highlight=False)
    console.print(comparison)
    return console.export_svg(title="fairqueue demo", code_format=_SVG, unique_id="demo")
