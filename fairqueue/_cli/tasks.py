"""`fairqueue tasks list`, `show`, `cancel` and `bump`."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

import click

from fairqueue._app import FairQueue
from fairqueue._broker import finding
from fairqueue._broker.listing import STATES, TaskInfo
from fairqueue._cli.common import (
    Count,
    Failure,
    fair_queue,
    fair_queue_for_reading,
    json_option,
    known_queues,
    note_change,
    print_json,
    valid_id,
    valid_tenant,
)
from fairqueue.monitoring._arguments import contents
from fairqueue.monitoring._outcome import outcome
from fairqueue.monitoring._words import printable, span

_PAGE = 500
_ids_argument = click.argument("ids", metavar="ID...", type=valid_id, nargs=-1, required=True)


def as_fields(task: TaskInfo) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(task) if not field.name.startswith("_"))
    values = {name: getattr(task, name) for name in names}
    times = {name: it for name, it in values.items() if isinstance(it, datetime)}
    return values | {name: it.strftime("%Y-%m-%dT%H:%M:%SZ") for name, it in times.items()}


def _absent(fq: FairQueue, task_id: str) -> str:
    return f"The store has no task {task_id!r}. {outcome(fq._app, task_id).message}"


def _when(task: TaskInfo) -> str:
    if task.state == "scheduled":
        return f"for {as_fields(task)['due_at']}"
    return f"(due {span(task.age)} ago)" if task.state == "running" else f"for {span(task.age)}"


def whose(task: TaskInfo) -> str:
    member = f", member {task.member!r}" if task.member else ""
    return f"task {task.name!r}, tenant {task.tenant!r}{member}, queue {task.queue!r}"


def _pages(
    fq: FairQueue, most: int, after: TaskInfo | str | None, **wanted: Any
) -> Iterator[TaskInfo]:
    while most > 0:
        try:
            page = fq.tasks(limit=min(most, _PAGE), after=after, **wanted)
        except ValueError as error:
            raise Failure(f"{error}.") from None
        yield from page
        if len(page) < min(most, _PAGE):
            return
        most, after = most - len(page), page[-1]


@click.group()
def tasks() -> None:
    """List, find, cancel or hurry single tasks."""


@tasks.command("list")
@click.argument("bare_tenant", metavar="[TENANT]", type=valid_tenant, required=False)
@click.option("-t", "--tenant", type=valid_tenant, metavar="TENANT", help="Only this tenant's.")
@click.option("-Q", "--queue", metavar="QUEUE", help="Only this queue's.")
@click.option("--state", type=click.Choice(STATES), help="Only those in this state.")
@click.option("--name", type=valid_id, metavar="TASK", help="Only tasks with this name.")
@click.option(
    "--limit", type=Count(0), default=50, show_default=True, metavar="N", help="0 is all."
)
@click.option("--after", type=valid_id, metavar="ID", help="The last id of the page before.")
@json_option
def list_tasks(
    bare_tenant: str | None, limit: int, after: str | None, as_json: bool, **wanted: Any
) -> None:
    """List tasks: running, queued in line order, scheduled, and dead."""
    if bare_tenant and wanted["tenant"] not in (None, bare_tenant):
        raise click.UsageError("Name one tenant.")
    fq, wanted["tenant"] = fair_queue_for_reading(), bare_tenant or wanted["tenant"]
    known_queues(fq, wanted["queue"])
    if as_json:
        print_json([as_fields(task) for task in _pages(fq, limit or sys.maxsize, after, **wanted)])
        return
    count = 0
    for count, task in enumerate(
        _pages(fq, limit + 1 if limit else sys.maxsize, after, **wanted), 1
    ):
        if limit and count > limit:
            click.echo("There are more: give the last id to --after, or use --limit 0.")
        else:
            # Not a table: an id must stay whole, to be copied.
            click.echo(f"{printable(task.id)}  {task.state} {_when(task)}\n    {whose(task)}")
    if not count:
        click.echo(
            "No task matches." if after or any(wanted.values()) else "The store has no task."
        )


@tasks.command()
@click.argument("task_id", metavar="ID", type=valid_id)
@click.option("--arguments", is_flag=True, help="Show its arguments too.")
@json_option
def show(task_id: str, arguments: bool, as_json: bool) -> None:
    """Show a task's place in line, what it waits for, and its expected start."""
    fq = fair_queue_for_reading()
    if not (task := fq.find(task_id)):
        raise Failure(_absent(fq, task_id))
    fields = as_fields(task)
    if arguments and (stored := finding.read_stored(fq._broker, task_id)):
        fields |= contents(fq._app, stored)[0]
    if as_json:
        print_json(fields)
        return
    fields |= {"age": span(task.age), "cost": f"{task.cost:.14g}"}
    fields["starts_in"] = None if task.starts_in is None else span(task.starts_in)
    for key, value in fields.items():
        if value is not None and key != "message":
            click.echo(printable(f"{key:<13}{value}"))
    click.echo(f"\n{task.message}")


def _why_not(fq: FairQueue, task_id: str) -> str:
    if not (task := finding.find(fq._broker, task_id)):
        return _absent(fq, task_id)
    if task.state == "dead":
        return f"Task {task_id!r} is dead; see `fairqueue dead`."
    return f"Task {task_id!r} has started. Only a waiting task can be cancelled or bumped."


def _change_each(
    fq: FairQueue, ids: tuple[str, ...], change: Callable[[str], bool], done: str
) -> None:
    problems = []
    for task_id in dict.fromkeys(ids):
        if change(task_id):
            note_change(what := f"{done} task {task_id!r}")
            click.echo(f"{what}.")
        else:
            problems.append(_why_not(fq, task_id))
    if problems:
        raise Failure("\n".join(problems))


@tasks.command()
@_ids_argument
def cancel(ids: tuple[str, ...]) -> None:
    """Remove waiting tasks, as revoked."""
    fq = fair_queue()
    # A task may have its own result backend, which must hear of the revoke.
    fq._app.loader.import_default_modules()
    _change_each(fq, ids, fq.cancel, "Cancelled")


@tasks.command()
@_ids_argument
def bump(ids: tuple[str, ...]) -> None:
    """Make waiting tasks due, and first in their tenant's line."""
    fq = fair_queue()
    _change_each(fq, ids, fq.bump, "Bumped")
