import os
from pathlib import Path

from celery import Celery

from fairqueue import FairQueue

url = os.environ.get("REDIS_URL", "redis://localhost")
app = Celery("tasks", broker=url, backend=url)
fq = FairQueue(app, Path(__file__).with_name("fairqueue.toml"))


@fq.task(tenant_from="account", cost=lambda account, rows: max(1, rows / 1000), deadline="5m")
def export(account: str, rows: int) -> str:
    return f"{rows} rows for {account}"
