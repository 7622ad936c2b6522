"""The demo's Celery app. Workers load it, and as a program it sends the load.

It keeps its records in the current folder.
"""

from __future__ import annotations

import os
import time
from pathlib import Path

from celery import Celery, signals

from fairqueue import FairQueue
from fairqueue._demo.load import POLICY, TASK_S, TENANTS

app = Celery("demo", broker=os.environ["FAIRQUEUE_DEMO_BROKER"])
app.conf.broker_connection_retry_on_startup = True


def _work(tenant: str, sent_at: float) -> None:
    started_at = time.time()
    time.sleep(TASK_S)
    with open("records", "a") as records:
        records.write(f"{tenant} {sent_at} {started_at} {time.time()}\n")


# The only difference between the two sides.
if os.environ["FAIRQUEUE_DEMO_SIDE"] == "fair":
    work = FairQueue(app, POLICY).task(name="work", tenant_from="tenant")(_work)
else:
    work = app.task(name="work")(_work)


def _note_ready(**_: object) -> None:
    Path("ready").touch()


signals.worker_ready.connect(_note_ready)

if __name__ == "__main__":
    for tenant in TENANTS:
        for _ in range(tenant.tasks):
            work.delay(tenant.name, time.time())
            time.sleep(tenant.every_s)
