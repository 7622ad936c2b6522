"""The service's policy and tasks. Each task sleeps in place of its work."""

from __future__ import annotations

import os
import random
import signal
import time

from celery import Celery

from fairqueue import FairQueue, Use

FLOOD, ENTERPRISE, PRO, QUIET = "brightloom", "kestrel-freight", "marlowe-labs", "fernhill-books"
ON_QUOTA, ON_RATE, SLOW = "pebblepay", "quillstack", "oddfellow-travel"
POLICY = {
    "max_deliveries": 2,
    # This bounds the load, whatever the visitor pauses.
    "defaults": {"plan": "free", "max_queued": 500},
    "plans": {
        "free": {"weight": 1},
        "pro": {"weight": 2, "quota": "100000/day"},
        "enterprise": {"weight": 4},
        "trial": {"quota": "600/hour"},
    },
    "tenants": {
        ENTERPRISE: {"plan": "enterprise"},
        PRO: {"plan": "pro"},
        SLOW: {"plan": "pro"},
        ON_QUOTA: {"plan": "trial"},
        ON_RATE: {"rate": "15/min", "burst": 3, "on_limit": "defer"},
    },
    "queues": {"documents": {"alert_age": "45s"}, "webhooks": {"alert_age": "2m"}},
    "resources": {"endpoint": {"limit": 2}},
}


def host_of(tenant: str) -> str:
    return f"hooks.{tenant}.example"


def _work(mean_s: float) -> None:
    time.sleep(mean_s * random.uniform(0.6, 1.4))


def build(broker_url: str) -> FairQueue:
    app = Celery("demo", broker=broker_url, set_as_current=False)
    app.conf.update(broker_connection_retry_on_startup=True, task_default_queue="documents")
    fq = FairQueue(app, POLICY)

    @fq.task(name="documents.render_invoice", shared=False)
    def render_invoice(invoice: int) -> None:
        _work(1.5)

    @fq.task(name="documents.import_row", shared=False)
    def import_row(row: int) -> None:
        _work(0.4)

    @fq.task(name="documents.export_report", shared=False, cost=5)
    def export_report(report: int) -> None:
        _work(2.5)

    @fq.task(name="documents.draw_preview", shared=False, deadline="30s")
    def draw_preview(invoice: int) -> None:
        _work(0.5)

    @fq.task(name="documents.send_reminder", shared=False)
    def send_reminder(invoice: int) -> None:
        _work(0.3)

    @fq.task(name="documents.read_scan", shared=False, acks_late=True, reject_on_worker_lost=True)
    def read_scan(file: str, megapixels: int) -> None:
        _work(0.5)
        if megapixels > 500:  # As the kernel ends a process that has run out of memory.
            os.kill(os.getpid(), signal.SIGKILL)

    endpoint = Use("endpoint", key_from="host")

    @fq.task(name="webhooks.deliver", shared=False, queue="webhooks", resource=endpoint)
    def deliver(host: str, event: str) -> None:
        _work(4 if host == host_of(SLOW) else 0.6)

    @fq.task(name="webhooks.sync_order", shared=False, queue="webhooks", ordered_by="order")
    def sync_order(order: str, step: str) -> None:
        _work(2)

    return fq
