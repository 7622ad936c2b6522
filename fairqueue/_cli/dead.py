"""`fairqueue dead list`, `show`, `retry` and `drop`."""

from __future__ import annotations

import click

from fairqueue._broker import admin
from fairqueue._cli import dead_letters
from fairqueue._cli.common import (
    Count,
    Failure,
    confirm,
    fair_queue,
    fair_queue_for_reading,
    json_option,
    print_json,
    yes_option,
)
from fairqueue.monitoring._words import counted, printable

_SHOWN_BYTES = 4096
_ids_argument = click.argument("ids", metavar="[ID]...", nargs=-1)
_all_option = click.option("--all", "every", is_flag=True, help="Every task on the dead list.")


def _missing(ids: list[str]) -> Failure:
    return Failure(f"The dead list has no {', '.join(map(repr, ids))}; see `fairqueue dead list`.")


@click.group()
def dead() -> None:
    """Read, retry or drop tasks that were given up on."""


@dead.command("list")
@click.option(
    "--limit",
    type=Count(0),
    metavar="N",
    help="The newest N, or 0 for all.  [default: 50, or all with --json]",
)
@json_option
def list_tasks(limit: int | None, as_json: bool) -> None:
    """List dead tasks, the newest first."""
    broker = fair_queue_for_reading()._broker
    most = 50 if limit is None and not as_json else limit
    tasks = [dead_letters.summary(task) for task in admin.list_dead(broker, most)]
    if as_json:
        print_json(tasks)
        return
    # Not a table: an id must stay whole, to be copied.
    for task in tasks:
        click.echo(printable("{id}  {died_at}  {reason}".format_map(task)))
        owner = "tenant {tenant!r}, member {member!r}" if task["member"] else "tenant {tenant!r}"
        click.echo(f"    task {{task!r}}, {owner}, queue {{queue!r}}".format_map(task))
    if not tasks:
        click.echo("The dead list is empty.")
    elif (more := admin.count_dead(broker) - len(tasks)) > 0:
        click.echo(f"There are {more:,} more; --limit 0 lists them all.")


@dead.command()
@click.argument("dead_id", metavar="ID")
@json_option
def show(dead_id: str, as_json: bool) -> None:
    """Show a dead task's arguments, or its bytes if it cannot be decoded."""
    fq = fair_queue_for_reading()
    if not (task := admin.read_dead(fq._broker, dead_id)):
        raise _missing([dead_id])
    if as_json:
        print_json(dead_letters.as_json(fq._app, task))
        return
    fields, raw = dead_letters.contents(fq._app, task)
    if raw is not None:
        cut = f" ... ({len(raw):,} bytes; --json has them all)" if raw[_SHOWN_BYTES:] else ""
        fields["bytes"] = f"{raw[:_SHOWN_BYTES]!r}{cut}"
    for key, value in (dead_letters.summary(task) | fields).items():
        if value is not None:
            click.echo(printable(f"{key:<13}{value}"))


def _remove(ids: tuple[str, ...], every: bool, yes: bool, *, retry: bool) -> None:
    if bool(ids) == every:
        raise click.UsageError("Give the ids from `fairqueue dead list`, or else --all.")
    broker = fair_queue()._broker
    if every and (ids := tuple(task.dead_id for task in admin.list_dead(broker))[::-1]):
        confirm(f"{'Retry' if retry else 'Drop'} {counted(len(ids), 'dead task')}?", yes)
    removed = {one: admin.remove_dead(broker, one, retry=retry) for one in dict.fromkeys(ids)}
    click.echo(f"{'Requeued' if retry else 'Dropped'} {counted(sum(removed.values()), 'task')}.")
    if not every and not all(removed.values()):
        raise _missing([one for one, was_there in removed.items() if not was_there])


@dead.command()
@_ids_argument
@_all_option
@yes_option
def retry(ids: tuple[str, ...], every: bool, yes: bool) -> None:
    """Queue dead tasks again, under their own ids and with no deadline."""
    _remove(ids, every, yes, retry=True)


@dead.command()
@_ids_argument
@_all_option
@yes_option
def drop(ids: tuple[str, ...], every: bool, yes: bool) -> None:
    """Delete dead tasks."""
    _remove(ids, every, yes, retry=False)
