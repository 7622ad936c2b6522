"""`fairqueue pause`, `resume`, `purge` and `eject`."""

from __future__ import annotations

import click

from fairqueue._app import FairQueue
from fairqueue._broker import admin
from fairqueue._celery.worker.ejection import BrokerFailedError, Ejection
from fairqueue._celery.worker.reporting import Reporter
from fairqueue._cli.common import (
    Failure,
    confirm,
    fair_queue,
    known_queues,
    note_change,
    valid_tenant,
    warn,
    yes_option,
)
from fairqueue._operations import UnreportedPurgeError
from fairqueue.monitoring._watch import Watch
from fairqueue.monitoring._words import counted

_tenant_option = click.option(
    "-t", "--tenant", type=valid_tenant, metavar="TENANT", help="The tenant."
)
_queue_option = click.option("-Q", "--queue", metavar="QUEUE", help="The queue.")
# A bare name could be either, and acting on the wrong one would do harm. It gets this advice.
_bare_name = click.argument("bare", metavar="", nargs=-1)
_NAME_ONE = "Say which it is: --tenant TENANT or --queue QUEUE."


def _set_paused(tenant: str | None, queue: str | None, bare: tuple[str, ...], paused: bool) -> None:
    if bare or (tenant is None) == (queue is None):
        raise click.UsageError(_NAME_ONE)
    fq = fair_queue()
    queues = known_queues(fq, queue)
    try:
        (fq.pause if paused else fq.resume)(tenant=tenant, queue=queue)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    waiting = counted(sum(admin.count_waiting(fq._broker, q, tenant) for q in queues), "task")
    subject = f"tenant {tenant!r}" if tenant else f"queue {queue!r}"
    note_change(what := f"{'Paused' if paused else 'Resumed'} {subject}")
    click.echo(f"{what}, which has {waiting} waiting.")


@click.command()
@_tenant_option
@_queue_option
@_bare_name
def pause(tenant: str | None, queue: str | None, bare: tuple[str, ...]) -> None:
    """Stop starting a tenant's or a queue's tasks.

    Running tasks finish, and new ones are still accepted.
    """
    _set_paused(tenant, queue, bare, True)


@click.command()
@_tenant_option
@_queue_option
@_bare_name
def resume(tenant: str | None, queue: str | None, bare: tuple[str, ...]) -> None:
    """Undo a pause."""
    _set_paused(tenant, queue, bare, False)


@click.command()
@_tenant_option
@_queue_option
@yes_option
@_bare_name
def purge(tenant: str | None, queue: str | None, yes: bool, bare: tuple[str, ...]) -> None:
    """Revoke a tenant's or a queue's waiting tasks.

    With both options, it revokes that tenant's tasks in that queue. Running tasks finish.
    """
    if bare or (tenant is None and queue is None):
        raise click.UsageError(_NAME_ONE)
    fq = fair_queue()
    broker, queues = fq._broker, known_queues(fq, queue)
    whose = f" of tenant {tenant!r}" * bool(tenant) + f" in queue {queue!r}" * bool(queue)
    # Import the tasks, since one may have its own result backend that must hear of the revoke.
    fq._app.loader.import_default_modules()
    if waiting := sum(admin.count_waiting(broker, name, tenant) for name in queues):
        confirm(f"Revoke {counted(waiting, 'waiting task')}{whose}? This cannot be undone.", yes)
    try:
        revoked = fq.purge(tenant=tenant, queue=queue) if waiting or yes else 0
        # Also with nothing to revoke, so that a purge that was interrupted can be finished.
        fq._report_purge(queues)
    except UnreportedPurgeError as error:
        note_change(f"Purged the waiting tasks{whose}")
        raise Failure(str(error)) from None
    if revoked:
        note_change(f"Purged {counted(revoked, 'task')}{whose}")
    click.echo(f"Revoked {counted(revoked, 'task')}{whose}.")
    if stock := sum(Watch(fq).stock_tasks(queues).values()):
        where = "Celery's broker still has" if fq._has_store else "Stock Celery's lists still have"
        warn(f"{where} {counted(stock, 'task')}; see `celery purge`.")


def _eject(fq: FairQueue, queue: str) -> str:
    """Says what it did."""
    if not fq._has_store:
        moved = counted(fq._adoption.eject(queue), "task")
        return f"Moved {moved} of queue {queue!r} to stock Celery's list."
    try:
        moved = counted(Ejection(fq._app, fq._broker).eject(queue), "task")
    except BrokerFailedError as error:
        raise Failure(
            f"Celery's broker did not take the tasks of queue {queue!r}: {error}. None is lost, "
            "but some may be out of every worker's reach until you eject again."
        ) from None
    return f"Moved {moved} of queue {queue!r} to Celery's broker."


@click.command()
@click.argument("queue", required=False)
def eject(queue: str | None) -> None:
    """Move waiting tasks back to Celery's broker, for a rollback."""
    fq = fair_queue()
    names, stats, policy = known_queues(fq, queue), Watch(fq).stats(most=1), fq._broker.policy()
    for name in names:
        takers = [
            worker
            for worker in stats.workers
            # A worker with another policy may not have `enabled = false` yet.
            if name in worker.queues
            and (policy._queue(name).enabled or worker.policy != policy._fingerprint)
        ]
        click.echo(_eject(fq, name))
        Reporter(fq._app, fq._broker).drain(name)  # No worker may be left to do so.
        if takers:
            warn(
                f"Queue {name!r} has {counted(len(takers), 'live fairqueue worker')} that will "
                "take the tasks straight back in. Unless you are going back to an earlier "
                "fairqueue, set enabled = false for the queue in every worker's policy, or stop "
                "the workers, and eject again."
            )
        elif name in stats.queues and (running := stats.queues[name].running):
            warn(f"Queue {name!r} has {counted(running, 'running task')}; eject again afterwards.")
