"""The steady loads of `benchmarks.estimates`, and the app that it shares with its workers."""

import os
import time
from typing import NamedTuple

import redis
from celery import Celery

from fairqueue import FairQueue

SLOTS, STARTS = 6, "starts"


class Sender(NamedTuple):
    """Keeps `backlog` tasks waiting, or else sends `per_s` tasks a second at random times."""

    tenant: str
    mean_s: float
    backlog: int = 0
    per_s: float = 0
    member: str | None = None
    task: str = "plain"
    queue: str | None = None


# Each has a worker of its own, and a queue of its own name unless its senders name others.
LOADS = {
    "weights": [Sender("weight-1", 1, 8), Sender("weight-2", 1, 15), Sender("weight-4", 1, 20)],
    "lengths": [Sender("short", 0.4, 25), Sender("medium", 1, 12), Sender("long", 3, 5)],
    "light": [Sender("flood", 1, 40), Sender("light", 1, per_s=1)],
    "members": [
        Sender("team", 1, 12, member="busy"),
        Sender("team", 1, 4, member="calm"),
        Sender("alone", 1, 15),
    ],
    "resource": [
        Sender("weight-1", 0.7, 6, task="calls"),
        Sender("weight-2", 0.7, 10, task="calls"),
        Sender("alone", 1, 15),
    ],
    "queues": [Sender(name, 1, 10, queue=name) for name in ("first", "second", "third")],
}
POLICY = {
    "tenants": {f"weight-{weight}": {"weight": weight} for weight in (2, 4)},
    "resources": {"api": {"limit": 2}},
}


def build(url):
    app, store = Celery("steady", broker=url), redis.Redis.from_url(url)
    fq = FairQueue(app, POLICY)

    def job(task, seconds):
        store.rpush(STARTS, f"{task.request.id} {time.time()}")
        time.sleep(seconds)

    fq.task(name="plain", bind=True, shared=False)(job)
    fq.task(name="calls", bind=True, shared=False, resource="api")(job)
    return app, fq


if url := os.environ.get("FAIRQUEUE_STEADY_BROKER"):
    app, _ = build(url)
