import os
import time

from celery import Celery

from fairqueue import FairQueue

url = os.environ.get("REDIS_URL", "redis://localhost")
app = Celery("tasks", broker=url, backend=url)
fq = FairQueue(app, {"resources": {"llm": {"limit": 2}}})


@fq.task(tenant_from="account", resource="llm")
def summarise(account: str, page: int) -> str:
    time.sleep(0.4)  # Stands in for a call to a model.
    return f"summary of page {page}"
