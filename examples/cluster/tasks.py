import os
import time

from celery import Celery

from fairqueue import FairQueue

app = Celery("tasks", broker=os.environ["BROKER_URL"], backend=os.environ["BROKER_URL"])
weights = {"small": {"weight": 1}, "medium": {"weight": 2}, "large": {"weight": 4}}
fq = FairQueue(app, {"tenants": weights}, store=os.environ["STORE_URL"])


@fq.task(tenant_from="account")
def export(account):
    time.sleep(0.05)
    return time.time()
