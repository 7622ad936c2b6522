import os
import time

from celery import Celery

from fairqueue import FairQueue

url = os.environ.get("REDIS_URL", "redis://localhost")
app = Celery("tasks", broker=url, backend=url)
fq = FairQueue(app)


@fq.task(tenant_from="account")
def export(account: str) -> str:
    time.sleep(0.5)
    return f"{account}.csv"
