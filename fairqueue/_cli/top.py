"""`fairqueue top`."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator

import click
from redis import RedisError
from rich.console import Console, Group
from rich.live import Live

from fairqueue._broker.stats import Stats
from fairqueue._cli import tables
from fairqueue._cli.common import (
    Count,
    Failure,
    Number,
    fair_queue_for_reading,
    json_option,
    print_json,
    session,
)
from fairqueue.monitoring._shares import LiveShares
from fairqueue.monitoring._watch import Watch
from fairqueue.monitoring._words import span

_SHARE_WINDOW_S, _MOST_TENANTS, _MOST_NOTES = 5, 200, 3


def _ticks(interval_s: float, count: int | None) -> Iterator[int]:
    for tick in itertools.islice(itertools.count(), count):
        time.sleep(interval_s if tick else 0)
        yield tick


class _Screen:
    def __init__(self, watch: Watch, console: Console, interval_s: float) -> None:
        self._watch, self._console = watch, console
        readings = max(1, round(_SHARE_WINDOW_S / interval_s))
        self._window = span(readings * interval_s)
        self._shares: dict[str, LiveShares] = defaultdict(lambda: LiveShares(readings))

    def frame(self, is_first: bool) -> Group:
        title = tables.plain(f"fairqueue top  {time.strftime('%X')}  Ctrl-C quits", "dim")
        try:
            stats = self._watch.stats(_MOST_TENANTS)
            notes = list(tables.warnings(stats, self._watch.stock_tasks(stats.queues)))
        except RedisError as error:
            if is_first:
                raise
            # Show only the error, since the last figures would look like live ones.
            return Group(title, tables.plain(Failure(session().describe(error)).message, "red"))
        for note in notes:
            note.truncate(self._console.width, overflow="ellipsis")
        head = Group(
            title, tables.legend(None if is_first else self._window), *notes[:_MOST_NOTES], ""
        )
        return self._fitted(head, stats)

    def _fitted(self, head: Group, stats: Stats) -> Group:
        shares = {name: self._shares[name].update(queue) for name, queue in stats.queues.items()}
        # Lines are scarce, so tenants are listed only for busy queues, if there are any.
        busy = {name: shares[name] for name, q in stats.queues.items() if q.queued or q.running}
        shares, most = busy or shares, self._console.height
        while True:
            frame = Group(head, *tables.overview(stats, shares, most))
            excess = len(self._console.render_lines(frame)) - self._console.height
            sizes = [min(most, len(stats.queues[name].tenants)) for name in shares]
            if excess <= 0 or (largest := max(sizes, default=0)) <= 1:
                return frame
            most = max(1, largest // 2, largest - max(1, excess // sizes.count(largest)))


@click.command()
@click.option(
    "--interval",
    type=Number(0.1, 3600),
    default=1.0,
    metavar="SECONDS",
    show_default=True,
    help="The time between readings.",
)
@click.option("--count", type=Count(1), metavar="N", help="Stop after N readings.")
@json_option
def top(interval: float, count: int | None, as_json: bool) -> None:
    """Watch queues and tenants live.

    With --json, or with no terminal, it prints one reading after another, and by default only one.
    """
    watch, console = Watch(fair_queue_for_reading()), tables.console()
    screen = _Screen(watch, console, interval)
    with contextlib.suppress(KeyboardInterrupt):
        if as_json:
            for _ in _ticks(interval, count or 1):
                print_json(watch.stats(_MOST_TENANTS).model_dump())
        elif not console.is_terminal:
            for tick in _ticks(interval, count or 1):
                console.print(screen.frame(is_first=not tick))
        else:
            with Live(console=console, screen=True, auto_refresh=False) as live:
                for tick in _ticks(interval, count):
                    live.update(screen.frame(is_first=not tick), refresh=True)
