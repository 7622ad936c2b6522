"""Tasks and request classes that misbehave. A test's worker loads them with `-I`."""

import fcntl
import os
import termios
from pathlib import Path

from billiard.connection import Connection
from celery.worker.control import inspect_command
from celery.worker.request import Request
from kombu.serialization import register
from kombu.utils import json
from kombu.utils.scheduling import round_robin_cycle

from tests.support.app import app, tasks
from tests.support.tasks import note
from tests.support.waiting import wait_for

FOLDER = Path(os.environ["FAIRQUEUE_TEST_FOLDER"])


class FailsWhenAccepted(Request):
    def on_accepted(self, pid, time_accepted):
        raise ValueError("on purpose")


class LastFirst(round_robin_cycle):
    """A `queue_order_strategy` that puts the queue last by name first, unless it was just used."""

    last_used = None

    def consume(self, n):
        return sorted(self.items[:n], key=lambda name: (name != self.last_used, name), reverse=True)

    def rotate(self, last_used):
        self.last_used = last_used


_decoded = set()


def _decode_once(text):
    """The consumer decodes a message, and then the pool does so again."""
    if text in _decoded:
        raise ValueError("on purpose")
    _decoded.add(text)
    return json.loads(text)


register("once", json.dumps, _decode_once, "application/x-once")


@inspect_command()
def jobs_in_pool(state):
    return len(state.consumer.pool._pool._cache)


@app.task(name="times", bind=True)
def times(self):
    return [self.request.eta, self.request.expires]


@app.task(name="half_sent")
def half_sent():
    """Its process pauses half-way through telling the worker, as one with a large error must."""
    send = Connection._send

    def in_two_parts(pipe, data):
        Connection._send = send
        send(pipe, data[:10])
        wait_for(lambda: not any(fcntl.ioctl(pipe.fileno(), termios.FIONREAD, bytes(4))))
        note(FOLDER, "half read")
        tasks.hold.run("acme", "rest")
        send(pipe, data[10:])

    Connection._send = in_two_parts


@app.task(name="slow_errback")
def slow_errback(request, error, traceback):
    """Celery calls an errback with these arguments in place, on the thread that reports."""
    note(FOLDER, "start", id=request.id, task="slow_errback")
    tasks.hold.run("acme", "errback")
