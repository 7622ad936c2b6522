"""An app with an urgent queue and a patient one. Copy it, and put your own tasks in."""

import os
import time
from pathlib import Path

from celery import Celery

from fairqueue import FairQueue

redis_url = os.environ.get("REDIS_URL", "redis://localhost:6379/0")
app = Celery("tasks", broker=redis_url, backend=redis_url)
fq = FairQueue(app, os.environ.get("POLICY_FILE", Path(__file__).with_name("fairqueue.toml")))


@fq.task(tenant_from="account")
def notify(account: str) -> str:
    """Urgent: someone is waiting for it."""
    time.sleep(0.05)
    return f"notified {account}"


@fq.task(tenant_from="account", queue="bulk", acks_late=True)
def rebuild_index(account: str) -> str:
    """Patient: it may wait, and its own worker means that it never starves."""
    time.sleep(0.5)
    return f"rebuilt the index of {account}"
