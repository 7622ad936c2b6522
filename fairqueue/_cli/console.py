"""`fairqueue console`."""

from __future__ import annotations

import contextlib
import signal
import threading

import click

from fairqueue._cli.common import Failure, fair_queue, fair_queue_for_reading, warn
from fairqueue.web._console import require_extra
from fairqueue.web._serving import is_loopback, serving


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=9819,
    metavar="N",
    show_default=True,
    help="The port to listen on.",
)
@click.option(
    "--bind",
    default="127.0.0.1",
    metavar="ADDRESS",
    show_default=True,
    help="The address to listen on. It has no login, so anyone who can reach that can use it.",
)
@click.option("--allow-changes", is_flag=True, help="Offer to pause, purge, cancel and override.")
@click.option("--show-arguments", is_flag=True, help="Show each task's arguments.")
@click.option(
    "--allow-host",
    "hosts",
    multiple=True,
    metavar="NAME",
    help="A further host name to answer to, such as a proxy's. It may be repeated.",
)
def console(
    port: int, bind: str, allow_changes: bool, show_arguments: bool, hosts: tuple[str, ...]
) -> None:
    """Serve the web console, read-only unless told otherwise."""
    try:
        require_extra()
    except ImportError as error:
        raise Failure(str(error)) from None
    if not bind:
        raise click.UsageError("--bind cannot be empty. For every address, give 0.0.0.0.")
    fq = fair_queue() if allow_changes else fair_queue_for_reading()
    if allow_changes:
        # A task may have a result backend of its own, which must hear of a cancel or a purge.
        fq._app.loader.import_default_modules()
    # In a container this is process 1, which ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rights = {"allow_changes": allow_changes, "show_arguments": show_arguments}
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        try:
            url = stack.enter_context(serving(fq, port=port, bind=bind, hosts=hosts, **rights))
        except OSError as error:
            said = str(error.strerror).partition(" (while")[0]
            raise Failure(
                f"Cannot listen on {bind} port {port}: {said}. Give another --port or --bind."
            ) from None
        if not is_loopback(bind):
            may = "read and change" if allow_changes else "read"
            warn(f"The console has no login: anyone who can reach {bind} can {may} everything.")
        mode = "changes allowed" if allow_changes else "read-only; see --allow-changes"
        click.echo(f"Serving the console at {url} ({mode})")
        threading.Event().wait()
