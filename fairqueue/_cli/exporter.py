"""`fairqueue exporter`."""

from __future__ import annotations

import contextlib
import logging
import signal

import click
from prometheus_client import CollectorRegistry, start_http_server

from fairqueue._cli.common import Count, Failure, fair_queue_for_reading
from fairqueue.monitoring import Collector


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=9818,
    metavar="N",
    show_default=True,
    help="The port to listen on.",
)
@click.option(
    "--bind",
    default="127.0.0.1",
    metavar="ADDRESS",
    show_default=True,
    help="The address to listen on. In a container, give 0.0.0.0.",
)
@click.option(
    "--tenants",
    type=Count(1),
    default=10,
    metavar="N",
    show_default=True,
    help="How many of each queue's worst tenants get series, besides those in the policy.",
)
def exporter(port: int, bind: str, tenants: int) -> None:
    """Serve Prometheus metrics, read from Redis at each scrape."""
    registry = CollectorRegistry()
    registry.register(Collector(fair_queue_for_reading(), tenants=tenants))
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # In a container this is process 1, which ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        server, thread = start_http_server(port, bind, registry)
    except OSError as error:
        raise Failure(
            f"Cannot listen on {bind} port {port}: {error.strerror}. Give another --port or --bind."
        ) from None
    with contextlib.suppress(KeyboardInterrupt):
        host = f"[{bind}]" if ":" in bind else bind
        click.echo(f"Serving metrics at http://{host}:{server.server_port}/metrics")
        thread.join()
