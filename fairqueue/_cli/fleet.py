"""`fairqueue fleet` and `worker`."""

from __future__ import annotations

import contextlib
import os
import sys

import click

from fairqueue._celery.fleet.plan import fleet_commands, worker_command
from fairqueue._celery.fleet.supervisor import Supervisor
from fairqueue._cli.common import fair_queue, session, warn

# With -h known, click would find it inside Celery's `-Pthreads`.
_PASS_ON = {"ignore_unknown_options": True, "help_option_names": ["--help"]}


def _app_name(options: tuple[str, ...]) -> str:
    if "-A" in options or "--app" in options:
        raise click.NoSuchOption("-A")
    return session().app_name or ""


def _say(message: str) -> None:
    # After a hang-up there is no terminal, and the fleet must still stop its workers.
    with contextlib.suppress(OSError):
        click.echo(f"fairqueue: {message}", err=True)


@click.command(context_settings=_PASS_ON)
@click.argument("options", metavar="[CELERY OPTIONS]", nargs=-1, type=click.UNPROCESSED)
def fleet(options: tuple[str, ...]) -> None:
    """Run the urgent pool, and a worker for each patient queue.

    Options go to every `celery worker`, but -c, --autoscale, -Q, -X and -B go to the urgent pool
    only. SIGTERM or Ctrl-C shuts down warm. A worker that dies is restarted.
    """
    name, fq = _app_name(options), fair_queue()
    commands = fleet_commands(name, fq._broker.policy(), fq._task_queues(), options)
    sys.exit(Supervisor(commands, _say).run())


@click.command(context_settings=_PASS_ON)
@click.argument("words", metavar="[QUEUE] [CELERY OPTIONS]", nargs=-1, type=click.UNPROCESSED)
def worker(words: tuple[str, ...]) -> None:
    """Run one worker of the fleet: a queue's, or else the urgent pool."""
    name, fq = _app_name(words), fair_queue()
    queue, policy = (
        words[0] if words and not words[0].startswith("-") else None,
        fq._broker.policy(),
    )
    if queue is not None and queue not in (*policy.queues, *fq._task_queues()):
        warn(f"Neither the policy nor task_queues has a queue {queue!r}. Check its spelling.")
    command = worker_command(name, policy, queue, words if queue is None else words[1:])
    sys.stdout.flush()
    os.execv(command[0], command)
