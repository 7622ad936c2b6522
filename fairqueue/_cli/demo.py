"""`fairqueue demo`."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from fairqueue._broker.local import NoLocalServerError
from fairqueue._cli.common import Failure
from fairqueue._demo import report
from fairqueue._demo.load import TOTAL
from fairqueue._demo.sides import DemoError, run_load, two_sides

embedded_option = click.option(
    "--embedded", is_flag=True, help="Use the embedded broker even if there is a redis-server."
)


class OutputFile(click.Path):
    """Checked before the work, which may be long."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, writable=True, path_type=Path)

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> Path:
        path = Path(str(super().convert(str(value), param, ctx)))
        if not path.parent.is_dir():
            self.fail(f"there is no folder {str(path.parent)!r}", param, ctx)
        return path


@contextlib.contextmanager
def stopping_as_on_ctrl_c() -> Iterator[None]:
    """`kill` and a closed terminal get the same clean-up as Ctrl-C."""
    numbers = (signal.SIGTERM, signal.SIGHUP)
    before = {n: signal.getsignal(n) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    for number in before:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@click.command()
@click.option("--svg", type=OutputFile(), help="Also write the result as a picture.")
@embedded_option
def demo(svg: Path | None, embedded: bool) -> None:
    """Run one noisy-neighbour load on stock Celery and on fairqueue.

    It starts private brokers and real workers, and needs no app.
    """
    console = Console(highlight=False)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn())
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    rows = [bars.add_task(title, total=TOTAL) for title in report.TITLES]

    def show(counts: list[int]) -> None:
        for row, count in zip(rows, counts, strict=True):
            bars.update(row, completed=count)

    try:
        with stopping_as_on_ctrl_c(), two_sides(None if embedded else "redis-server") as sides:
            broker = "an embedded fakeredis server" if sides[0].is_embedded else "redis-server"
            console.print(f"Broker: {broker}, private to this demo.")
            console.print("Running the same load on two real Celery workers, for about 15 s.\n")
            with bars:
                run_load(sides, show)
            comparison = report.compare(*(side.records() for side in sides))
    except (DemoError, NoLocalServerError) as error:
        raise Failure(str(error)) from None
    console.print(comparison)
    if svg:
        svg.write_text(report.picture(comparison), encoding="utf-8")
