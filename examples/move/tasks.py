import os
import time

from celery import Celery

from fairqueue import FairQueue

app = Celery("tasks", broker=os.environ["BROKER_URL"])
# With no STORE_URL, the broker is the store.
fq = FairQueue(app, store=os.environ.get("STORE_URL"))


@fq.task(tenant_from="account", ordered_by="account")
def handle(account, number):
    time.sleep(0.02)
    with open(os.environ["EVENTS_FILE"], "a") as events:
        events.write(f"{account} {number} {'new' if 'STORE_URL' in os.environ else 'old'}\n")
