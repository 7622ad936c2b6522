import os
import time

from celery import Celery

from fairqueue import FairQueue

store = os.environ["STORE_URL"]
app = Celery("tasks", broker=os.environ["BROKER_URL"], backend=store)
fq = FairQueue(app, store=store)


@fq.task(tenant_from="account")
def export(account: str) -> str:
    time.sleep(0.5)
    return f"{account}.csv"
