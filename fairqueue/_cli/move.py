"""`fairqueue move`."""

from __future__ import annotations

import contextlib
import signal
import sys
import time
from collections.abc import Iterator

import click
from kombu.exceptions import OperationalError
from redis import exceptions

from fairqueue._app import FairQueue
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE, Client
from fairqueue._broker.move import rounds
from fairqueue._broker.move.rounds import Left, Move
from fairqueue._broker.move.stores import MoveError, Store, unfinished
from fairqueue._cli.common import Failure, fair_queue, note_change, warn
from fairqueue._errors import PolicyError
from fairqueue._policy import units
from fairqueue._transport.store import open_store
from fairqueue.monitoring._words import address, counted, listed, span

# The exit status of a move that ends with work left in the old store.
_UNFINISHED = 3
_PAUSE_S, _QUIET_S, _LOG_EVERY_S = 0.1, 2, 5
_AGAIN = "Nothing is lost: run the same command again."


def move_warnings(broker: Broker) -> list[str]:
    """For `fairqueue status`."""
    if not (found := unfinished(broker)):
        return []
    if found.is_running:
        return [f"A move to {found.to_name} is running, and takes the tasks from here."]
    words = [f"A move to {found.to_name} is unfinished."]
    if found.in_journal:
        words.append(
            f"Its journal has {counted(found.in_journal, 'task')} or other records, "
            "which may be in neither store's figures."
        )
    if found.held_keys:
        words.append(f"It holds {counted(found.held_keys, 'key')}, whose tasks cannot start here.")
    return [" ".join([*words, "Run `fairqueue move` again."])]


def _trouble(where: str, error: Exception) -> str:
    said = str(error).rstrip(".")
    if isinstance(error, exceptions.AuthenticationError):
        return f"{where} refused the login: {said}."
    if isinstance(error, (*UNREACHABLE, OperationalError)):
        return f"{where} cannot be reached: {said}."
    return f"{where} answered with an error: {said}."


def _open(fq: FairQueue, url: str | None, flag: str) -> Store:
    broker, server = fq._broker, fq._server
    try:
        if url is not None:
            server = open_store(url)
            broker = Broker(Client(server, patient=True), broker.policy)
        name = address(server.describe())
        if prefix := broker.shards[0].keys.global_prefix:
            name += f" (prefix {prefix!r})"
        return Store(broker, name)
    except PolicyError as error:
        raise Failure(str(error) if url is None else f"{flag}: {error}") from None
    except (exceptions.RedisError, OperationalError, OSError) as error:
        if url is None:
            raise
        where = f"Redis at {address(server.describe())}"
        refused = isinstance(error, exceptions.AuthenticationError)
        advice = "Check the user and password in" if refused else "Start it, or correct"
        raise Failure(f"{_trouble(where, error)} {advice} {flag}.") from None


def _in_words(left: Left) -> str:
    parts = (f"{count:,} {state}" for state, count in left._asdict().items() if count)
    return listed(parts)


class _Progress:
    """One line that changes on a terminal. In a log, a line every few seconds if it has changed."""

    def __init__(self) -> None:
        self._is_terminal = sys.stdout.isatty()
        self._text, self._shown_at = "", -float(_LOG_EVERY_S)

    def show(self, text: str, *, at_once: bool = False) -> None:
        is_due = at_once or self._is_terminal or time.monotonic() - self._shown_at >= _LOG_EVERY_S
        if text != self._text and is_due:
            self._text, self._shown_at = text, time.monotonic()
            if self._is_terminal:
                click.echo(f"\r\x1b[K{text}", nl=False)
            else:
                click.echo(f"{time.strftime('%H:%M:%S')} {text}")

    def clear(self) -> None:
        if self._is_terminal and self._text:
            click.echo("\r\x1b[K", nl=False)
            self._text = ""


class _Run:
    def __init__(self, move: Move) -> None:
        self.move, self.is_stopping = move, False
        self._progress, self._warned = _Progress(), 0

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM ends the round, and a second ends the command."""

        def stop(*_: object) -> None:
            if self.is_stopping:
                raise KeyboardInterrupt
            self.is_stopping = True

        before = {one: signal.signal(one, stop) for one in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            self._warn_of_conflicts()
            self._progress.clear()
            for one, handler in before.items():
                signal.signal(one, handler)

    def begin(self) -> None:
        for _ in self.move.begin():
            carried = self.move.carried
            self._progress.show(
                f"Copying: {counted(self.move.settings.copied, 'setting')}, "
                f"{counted(carried['quota'], 'quota')}, usage {carried['usage']:,}."
            )
            if self.is_stopping:
                return

    def until_empty(self, wait_s: float) -> bool:
        gives_up_at = None
        while not self.is_stopping:
            self._round()
            if not self.move.left and self.move.settle():
                return True
            self._show_left()
            if self.move.has_caught_up:
                gives_up_at = gives_up_at or time.monotonic() + wait_s
                if time.monotonic() >= gives_up_at:
                    break
                time.sleep(_PAUSE_S)
        return False

    def follow(self) -> bool:
        """Returns whether the old store was empty when it was stopped."""
        moved, quiet_since, is_settled = 0, time.monotonic(), False
        while not self.is_stopping:
            try:
                self._round()
                if self.move.left or moved != (moved := self.move.carried["task"]):
                    quiet_since, is_settled = time.monotonic(), False
                    self._show_left()
                elif not is_settled and time.monotonic() - quiet_since >= _QUIET_S:
                    is_settled = self.move.settle()
                    if is_settled:
                        self._progress.show(f"{self.moved} Nothing is left.", at_once=True)
            except UNREACHABLE as error:
                self._progress.show(f"{_trouble('A store', error)} Trying again.", at_once=True)
                self._wait_for_stores()
                is_settled = False
            if self.move.has_caught_up:
                time.sleep(_PAUSE_S)
        if self.move.has_caught_up:
            self._round()
        return self.move.has_caught_up and not self.move.left and self.move.settle()

    @property
    def moved(self) -> str:
        return f"Moved {counted(self.move.carried['task'], 'task')}."

    @property
    def fan_outs(self) -> str:
        waits = self.move.left and self.move.waits_for_fan_out
        return " A fan-out needs the old workers to finish it." if waits else ""

    def _wait_for_stores(self) -> None:
        """With no round meanwhile, the old workers soon start tasks again."""
        while not self.is_stopping:
            time.sleep(1)
            with contextlib.suppress(*UNREACHABLE):
                self.move.source.check()
                self.move.target.check()
                return

    def _round(self) -> None:
        self.move.round()
        self._warn_of_conflicts()

    def _warn_of_conflicts(self) -> None:
        for conflict in self.move.settings.conflicts[self._warned :]:
            self._progress.clear()
            warn(f"Both stores have changed the {conflict}. The new store keeps its own.")
            self._warned += 1

    def _show_left(self) -> None:
        left = f"Left: {_in_words(self.move.left)}." if self.move.left else "More may come."
        self._progress.show(f"{self.moved} {left}{self.fan_outs}")


def _move(source: Store, target: Store, follow: bool, wait_s: float) -> None:
    run = _Run(move := Move(source, target))
    began_ms = source.broker.shards[0].read()[0]
    limit = "until interrupted" if follow else f"waiting up to {span(wait_s)} for running tasks"
    click.echo(f"Moving from {source.name} to {target.name}, {limit}.")
    note_change(f"Began a move from {source.name} to {target.name}")
    if not target.has_worker():
        warn("The new store has no worker, so what is moved will wait until it has.")
    with run.showing():
        run.begin()
        is_empty = run.follow() if follow else run.until_empty(wait_s)
        if is_empty:
            move.end()
        else:
            move.pause()
    if not follow and move.produced_at_ms > began_ms:
        warn("Tasks were sent to the old store meanwhile. To keep moving those, add --follow.")
    if is_empty:
        click.echo(f"{run.moved} Nothing is left in {source.name}.")
        return
    left = f"has tasks left: {_in_words(move.left)}" if move.left else "may have more"
    advice = f"{run.fan_outs} Run the same command again to finish."
    click.echo(f"{run.moved} {source.name} {left}.{advice}")
    sys.exit(_UNFINISHED)


def _abandon(source: Store) -> None:
    if not source.to:
        click.echo(f"No move from {source.name} is unfinished.")
        return
    click.echo(
        f"Gave up the move to {source.to_name}, and took back "
        f"{counted(rounds.abandon(source), 'task')} that it had not confirmed."
    )


def _duration(text: str) -> float:
    return 0 if text == "0" else units.parse_duration(text)


@click.command()
@click.option("--from", "from_url", metavar="URL", help="The old store.  [default: the app's]")
@click.option("--to", "to_url", metavar="URL", help="The new store.  [default: the app's]")
@click.option("--follow", is_flag=True, help="Keep moving what is sent to the old store.")
@click.option(
    "--wait",
    type=_duration,
    default="10m",
    show_default=True,
    metavar="DURATION",
    help="Without --follow, how long to wait for the old store's running tasks.",
)
@click.option("--abandon", is_flag=True, help="Give up a move whose new store is gone for good.")
def move(
    from_url: str | None, to_url: str | None, follow: bool, wait: float, abandon: bool
) -> None:
    """Move tasks, quotas, usage and overrides to another store.

    It is safe to interrupt, and to run again. It exits 0 if the old store is empty, and 3 if it
    still has tasks.
    """
    if abandon and (to_url is not None or follow):
        raise click.UsageError("--abandon takes only --from.")
    if from_url is None and to_url is None and not abandon:
        raise click.UsageError(
            "Name the other store: --to URL, or --from URL if the app has the new one already."
        )
    fq = fair_queue()
    source = _open(fq, from_url, "--from")
    try:
        if abandon:
            _abandon(source)
        else:
            _move(source, _open(fq, to_url, "--to"), follow, wait)
    except MoveError as error:
        raise Failure(str(error)) from None
    except (exceptions.RedisError, OperationalError, OSError) as error:
        raise Failure(f"{_trouble('A store', error)}\n{_AGAIN}") from None
