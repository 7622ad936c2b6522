"""`fairqueue status`, `check` and `why`."""

from __future__ import annotations

import sys

import click

from fairqueue._broker.asking import ShardsDownError
from fairqueue._cli import tables
from fairqueue._cli.common import (
    Count,
    Failure,
    fair_queue_for_reading,
    json_option,
    known_queues,
    print_json,
    session,
    valid_tenant,
)
from fairqueue._cli.move import move_warnings
from fairqueue._cli.tasks import as_fields, whose
from fairqueue.monitoring import _shards
from fairqueue.monitoring._kept import misfits
from fairqueue.monitoring._lateness import EXIT_CODES, findings
from fairqueue.monitoring._outcome import outcome
from fairqueue.monitoring._shares import recent_shares
from fairqueue.monitoring._watch import Watch
from fairqueue.monitoring._words import printable


@click.command()
@click.option(
    "--tenants",
    type=Count(0),
    metavar="N",
    help="How many tenants to list for each queue.  [default: 10, or 1000 with --json]",
)
@json_option
def status(tenants: int | None, as_json: bool) -> None:
    """Show what waits, for how long, and whose it is."""
    watch = Watch(fq := fair_queue_for_reading())
    most = tenants if tenants is not None else 1000 if as_json else 10
    missing = watch.missing_plans() + move_warnings(fq._broker)
    if as_json:
        warnings = missing + misfits(stats := watch.stats(most)) + _shards.half_pauses(stats)
        print_json(stats.model_dump() | ({"warnings": warnings} if warnings else {}))
        return
    stats = watch.stats(max(most, 200))
    shares = {name: recent_shares(queue) for name, queue in stats.queues.items()}
    notes = [*tables.totals(stats), *tables.warnings(stats, watch.stock_tasks(stats.queues))]
    notes += [tables.plain(f"! {message}", "yellow") for message in missing]
    if store := _shards.store(stats):
        notes.insert(0, tables.plain(store, "dim"))
    console = tables.console()
    for part in (*tables.overview(stats, shares, most), "", tables.legend(), *notes):
        console.print(part)


@click.command()
@click.option("-Q", "--queue", metavar="QUEUE", help="Check only this queue.")
@json_option
def check(queue: str | None, as_json: bool) -> None:
    """Exit 0, 1 or 2 by whether work is late.

    1 is a ticket: one tenant is past alert_age, or overrides name a plan that the policy lacks.
    2 is a page: several tenants are late, one is past an alert_age of its own, a late queue is not
    moving or has no worker, a Cluster's shard is down, or the check itself failed.
    """
    try:
        with session().explaining():
            watch = Watch(fq := fair_queue_for_reading())
            names, stats = known_queues(fq, queue), watch.stats(most=10)
            found = [f for f in findings(stats, watch.stock_tasks(names)) if f.queue in names]
            missing = watch.missing_plans()
            missing += [
                _shards.half_paused(name, it)
                for name, it in stats.queues.items()
                if it.paused_shards and name in names
            ]
    except Failure as failure:
        # A failure would exit 1, which here means that nobody need be woken.
        if as_json:
            print_json({"severity": "page", "error": failure.message, "queues": []})
        else:
            click.echo(f"PAGE: {failure.message}")
        sys.exit(EXIT_CODES["page"])
    severity = found[0].severity if found else "ok"
    if missing and severity == "ok":
        severity = "ticket"
    if outage := _shards.outage(stats.shards, stats.shards_down):
        severity = "page"
    if as_json:
        report: dict[str, object] = {
            "severity": severity,
            "queues": [finding._asdict() for finding in found],
        }
        if outage:
            report |= {"error": outage, "shards_down": stats.shards_down}
        print_json(report | ({"warnings": missing} if missing else {}))
    else:
        lines = [f"{finding.severity.upper()}: {finding.message}" for finding in found]
        # The worst comes first, for monitors that read only one line.
        place = sum(finding.severity != "ok" for finding in found)
        lines[place:place] = [f"TICKET: {printable(message)}" for message in missing]
        lines[:0] = [f"PAGE: {outage}"] if outage else []
        click.echo("\n".join(lines) or "OK: There is no fair queue to check.")
    sys.exit(EXIT_CODES[severity])


@click.command()
@click.argument("name", metavar="TENANT_OR_TASK_ID", type=valid_tenant)
@json_option
def why(name: str, as_json: bool) -> None:
    """Say what a tenant's work, or one task, waits for."""
    fq = fair_queue_for_reading()
    try:
        found = fq.why(name)
    except ShardsDownError as as_tenant:
        # It would be on that shard as a tenant, but may be a task on another.
        try:
            fq.find(name)
        except ShardsDownError:
            raise as_tenant from None
        found = []
    if not found and (task := fq.find(name)):
        if as_json:
            print_json(as_fields(task))
        else:
            click.echo(f"This is {whose(task)}.\n{task.message}")
    elif as_json:
        print_json({"tenant": name, "queues": [reason._asdict() for reason in found]})
    elif not found and (ended := outcome(fq._app, name)).state:
        click.echo(f"Task {name!r} has ended. {ended.message}")
    else:
        nothing = (
            f"Tenant {name!r} has no work in any queue, and had none lately. "
            "No task has that id either."
        )
        click.echo("\n".join(reason.message for reason in found) or nothing)
