"""The same tasks on each system. A benchmark and its workers build them from the same settings."""

import json
import os
import time
from types import SimpleNamespace

from celery import Celery

from fairqueue import FairQueue

FAIRQUEUE, STOCK, STOCK_FAIR = "fairqueue", "stock", "stock, prefetch 1 + acks_late"
DRAMATIQ, RANCH = "dramatiq", "celery-ranch"
# Admission is on, and never refuses.
POLICY = {"defaults": {"rate": "1000000/s", "max_queued": 1_000_000}}


def build(peer, url, record, backend=False, policy=None, store=None):
    """`record` is a file to which each task appends a line: its argument, and when it ended."""
    log = os.open(record, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def job(tenant, note=0, seconds=0):
        if seconds:
            time.sleep(seconds)
        os.write(log, b"%b %.6f %.6f\n" % (tenant.encode(), note, time.time()))

    if peer == DRAMATIQ:
        import dramatiq
        from dramatiq.brokers.redis import RedisBroker

        dramatiq.set_broker(broker := RedisBroker(url=url))
        actor = dramatiq.actor(job, actor_name="job", broker=broker)
        return SimpleNamespace(app=broker, send=actor.send)
    app = Celery("benchmark", broker=url, backend=url if backend else None)
    app.set_default()
    if peer == STOCK_FAIR:
        app.conf.update(worker_prefetch_multiplier=1, task_acks_late=True)
    if peer == RANCH:
        from celery_ranch import lru_task

        task = lru_task(app, name="job", shared=False)(job)
        return SimpleNamespace(
            app=app, send=lambda tenant, *rest: task.lru_delay(tenant, tenant, *rest)
        )
    fq = (
        FairQueue(app, policy or POLICY, **{"store": store} if store else {})
        if peer == FAIRQUEUE
        else None
    )
    options = {"tenant_from": "tenant"} if fq else {}
    task = (fq or app).task(name="job", shared=False, **options)(job)
    return SimpleNamespace(app=app, fq=fq, task=task, send=task.delay)


if settings := os.environ.get("FAIRQUEUE_BENCHMARK"):
    peer = build(**json.loads(settings))
    app = broker = peer.app
