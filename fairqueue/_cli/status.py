"""`fairqueue status`."""

from __future__ import annotations

import click

from fairqueue._cli.common import fair_queue, json_option, print_json


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show what waits, for how long, and whose it is."""
    stats = fair_queue().stats()
    if as_json:
        print_json(stats.model_dump())
        return
    for name, queue in stats.queues.items():
        click.echo(f"{name!r}: {queue.queued} queued, the oldest for {queue.oldest_age:.1f}s")
