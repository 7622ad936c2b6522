"""`fairqueue simulate` and `fairqueue record`."""

from __future__ import annotations

import contextlib
import importlib.util
import math
from collections.abc import Iterator
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from fairqueue._broker.local import NoLocalServerError
from fairqueue._cli.common import Count, Failure, fair_queue_for_reading, json_option, print_json
from fairqueue._cli.demo import OutputFile, embedded_option, stopping_as_on_ctrl_c
from fairqueue._policy import units
from fairqueue._policy.model import Policy
from fairqueue._policy.source import read_policy
from fairqueue._simulation import kept
from fairqueue._simulation import simulate as simulation
from fairqueue._simulation.cells import DateOrder, DecimalMark
from fairqueue._simulation.columns import ColumnNames
from fairqueue._simulation.recording import NoWorkerError, Recorder
from fairqueue._simulation.sheet import TraceError
from fairqueue._simulation.tables import count, tabulate
from fairqueue._simulation.trace import read_trace
from fairqueue.monitoring._words import printable

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def _progress() -> Progress:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _named_policies(paths: tuple[Path, ...]) -> list[tuple[str, Policy]]:
    names = ["FIFO", *(path.stem for path in paths)]
    named = [(p.stem if names.count(p.stem) == 1 else str(p), read_policy(p)) for p in paths]
    return named or [("fairqueue", Policy())]


def _check_plot(_context: object, _option: object, path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in _PLOT_FORMATS:
        raise click.BadParameter(f"the file's name must end in {', '.join(_PLOT_FORMATS)}")
    if path and not importlib.util.find_spec("matplotlib"):
        raise Failure(
            "--plot needs matplotlib, which the `plot` extra brings: pip install matplotlib"
        )
    return path


def _column_names(choices: tuple[str, ...], *, has_members: bool) -> ColumnNames:
    try:
        return ColumnNames(choices, has_members=has_members)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="'--column'") from None


@click.command()
@click.argument("trace_path", metavar="TRACE.csv", type=click.Path(path_type=Path))
@click.option(
    "--policy",
    "policy_paths",
    metavar="FILE",
    multiple=True,
    type=click.Path(path_type=Path),
    help="A policy file. Give two to compare them. With none, all tenants are equal.",
)
@click.option(
    "--slots",
    type=Count(1),
    metavar="N",
    required=True,
    help="The slots of all workers together, except those of patient queues.",
)
@click.option(
    "--top",
    type=Count(0),
    default=10,
    metavar="N",
    show_default=True,
    help="How many tenants and members to list, from the one with the most work.",
)
@click.option(
    "--plot", type=OutputFile(), callback=_check_plot, help="Draw the waits: .png, .svg or .pdf."
)
@click.option(
    "--column",
    "columns",
    metavar="FIELD=NAME",
    multiple=True,
    help="The trace's own name for a column, such as member=userId or duration_ms=took.",
)
@click.option("--no-members", is_flag=True, help="Ignore the trace's member column.")
@click.option(
    "--decimal",
    type=click.Choice(["point", "comma"]),
    help="The trace's decimal mark, if its numbers do not show it.",
)
@click.option(
    "--dates",
    type=click.Choice(["dmy", "mdy"]),
    help="Whether 01/02/2026 has the day or the month first, if no date shows it.",
)
@embedded_option
@json_option
def simulate(
    trace_path: Path,
    policy_paths: tuple[Path, ...],
    slots: int,
    top: int,
    plot: Path | None,
    columns: tuple[str, ...],
    no_members: bool,
    decimal: DecimalMark | None,
    dates: DateOrder | None,
    embedded: bool,
    as_json: bool,
) -> None:
    """Replay a trace under FIFO and under a policy.

    The trace has the columns arrival_s, tenant and duration_s, and may have cost, deadline_s,
    queue and member. It runs through the real scheduler on a private broker, and needs no app.
    A policy that keeps slots is also replayed without them, to show what they cost.
    """
    names = _column_names(columns, has_members=not no_members)
    policies = _named_policies(policy_paths)
    try:
        trace = read_trace(trace_path, decimal, dates, names)
        for name, policy in policies:
            for warning in kept.warnings(trace, policy, slots):
                click.echo(printable(f"Warning: {name}: {warning}"), err=True)
        with stopping_as_on_ctrl_c(), _progress() as bars:
            replays = len(simulation.replays_for(trace, policies, slots))
            row = bars.add_task(count(replays, "replay"), total=replays * len(trace.tasks))
            result = simulation.simulate(
                trace,
                policies,
                slots,
                None if embedded else "redis-server",
                top,
                lambda settled: bars.update(row, completed=settled),
            )
    except (TraceError, NoLocalServerError) as error:
        raise Failure(str(error)) from None
    if as_json:
        print_json(result.model_dump())
    else:
        console = Console(highlight=False)
        # In a file or a pipe no figure or name is cut to fit.
        console.width = console.width if console.is_terminal else 400
        encoding = console.encoding

        def shown(name: str) -> str:
            return printable(name).encode(encoding, "backslashreplace").decode(encoding)

        console.print(tabulate(result, top, shown))
    if plot:
        from fairqueue._simulation.plot import draw

        draw(result, plot)


def _seconds(_context: object, _option: object, text: str | None) -> float:
    try:
        return math.inf if text is None else units.parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@contextlib.contextmanager
def _summing_up(recorder: Recorder, path: Path) -> Iterator[None]:
    try:
        with contextlib.suppress(KeyboardInterrupt), stopping_as_on_ctrl_c():
            yield
    finally:
        lines = [f"Wrote {count(recorder.rows, 'task')} to {path}."]
        if recorder.estimated:
            lines.append(f"{recorder.estimated:,} of them expired, and were given a mean run time.")
        if recorder.moves:
            lines.append(
                "A shard moved to another node, so a few seconds of its tasks are missing."
            )
        if recorder.left_out:
            lines.append(
                f"Left out {recorder.left_out:,} that expired: no task ran to show a time."
            )
        click.echo("\n".join(lines), err=True)


@click.command()
@click.argument("path", metavar="TRACE.csv", type=OutputFile())
@click.option(
    "--duration",
    metavar="TIME",
    callback=_seconds,
    help="Stop after this long, such as 10m. By default it runs until Ctrl-C.",
)
@click.option("--limit", type=Count(1), metavar="N", help="Stop after this many tasks have run.")
@click.option("--force", is_flag=True, help="Overwrite the file if it exists.")
def record(path: Path, duration: float, limit: int | None, force: bool) -> None:
    """Write a trace of the live system, for `simulate`.

    It only listens: it writes nothing to the broker, and takes no work from it.
    """
    if path.is_file() and not force:
        raise Failure(f"{path} exists. Name another file, or add --force to overwrite it.")
    recorder = Recorder(fair_queue_for_reading()._broker)
    click.echo("Waiting for a worker's next heartbeat.", err=True)
    try:
        with (
            recorder.attached(),
            open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as output,
            _summing_up(recorder, path),
            _progress() as bars,
        ):
            bars.console.print("Recording. Ctrl-C ends it.")
            row = bars.add_task("0 tasks", total=None if duration == math.inf else duration)

            def show(so_far_s: float) -> None:
                bars.update(row, completed=so_far_s, description=count(recorder.rows, "task"))

            recorder.write(output, duration, limit or math.inf, show)
    except NoWorkerError as error:
        raise Failure(str(error)) from None
    except OSError as error:
        raise Failure(f"Cannot write {path}: {error.strerror}") from None
