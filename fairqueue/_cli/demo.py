"""`fairqueue demo`."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import webbrowser
from collections.abc import Iterator
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from fairqueue._broker.local import NoLocalServerError
from fairqueue._cli.common import Failure
from fairqueue._demo import report
from fairqueue._demo.live.service import running_service
from fairqueue._demo.load import TOTAL
from fairqueue._demo.processes import DemoError
from fairqueue._demo.sides import run_load, two_sides
from fairqueue.web._console import require_extra
from fairqueue.web._serving import serving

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


def _say_broker(is_embedded: bool) -> None:
    broker = "an embedded fakeredis server" if is_embedded else "redis-server"
    click.echo(f"Broker: {broker}, private to this demo.")


def _compare(program: str | None, svg: Path | None) -> None:
    console = Console(highlight=False)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn())
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    rows = [bars.add_task(title, total=TOTAL) for title in report.TITLES]

    def show(counts: list[int]) -> None:
        for row, count in zip(rows, counts, strict=True):
            bars.update(row, completed=count)

    with stopping_as_on_ctrl_c(), two_sides(program) as sides:
        _say_broker(sides[0].is_embedded)
        console.print("Running the same load on two real Celery workers, for about 15 s.\n")
        with bars:
            run_load(sides, show)
        comparison = report.compare(*(side.records() for side in sides))
    console.print(comparison)
    if svg:
        svg.write_text(report.picture(comparison), encoding="utf-8")


def _open_in_browser(url: str) -> None:
    # With no desktop, Python would pick a text browser, which takes over the terminal.
    if sys.platform == "darwin" or any(map(os.getenv, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
        # The call may last until the browser is closed.
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()


def _serve_console(program: str | None, port: int) -> None:
    try:
        require_extra()
    except ImportError as error:
        raise Failure(str(error)) from None
    with (
        contextlib.suppress(KeyboardInterrupt),
        stopping_as_on_ctrl_c(),
        running_service(program) as service,
        contextlib.ExitStack() as stack,
    ):
        site = serving(service.fq, port=port, allow_changes=True, show_arguments=True)
        try:
            url = stack.enter_context(site)
        except OSError as error:
            said = str(error.strerror).partition(" (while")[0]
            raise Failure(f"Cannot listen on port {port}: {said}. Give another --port.") from None
        _say_broker(service.is_embedded)
        click.echo("Starting real Celery workers, for a made-up service and its tenants.")
        service.start_workers()
        click.echo(f"Serving the console at {url} (changes allowed). Ctrl-C ends the demo.")
        _open_in_browser(url)
        service.send_load()


@click.command()
@click.option("--svg", type=OutputFile(), help="Also write the result as a picture.")
@click.option("--console", is_flag=True, help="Serve the web console on a live load, until Ctrl-C.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The console's port. By default, any that is free.",
)
@embedded_option
def demo(svg: Path | None, console: bool, port: int | None, embedded: bool) -> None:
    """Run one noisy-neighbour load on stock Celery and on fairqueue.

    With --console, show the web console on a busy service instead. Either way it starts private
    brokers and real workers, and needs no app.
    """
    if console and svg:
        raise click.UsageError("--svg draws the comparison, which --console does not run.")
    if port is not None and not console:
        raise click.UsageError("--port needs --console.")
    program = None if embedded else "redis-server"
    try:
        if console:
            _serve_console(program, port or 0)
        else:
            _compare(program, svg)
    except (DemoError, NoLocalServerError) as error:
        raise Failure(str(error)) from None
