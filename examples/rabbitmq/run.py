import contextlib
import os
import subprocess
import sys

import servers
from celery import Celery

if not servers.RABBITMQ:
    sys.exit("This example needs rabbitmq-server")

with contextlib.ExitStack() as running:
    os.environ["BROKER_URL"] = running.enter_context(servers.rabbitmq()) + "example"
    os.environ["STORE_URL"] = running.enter_context(servers.redis())
    from tasks import export, fq

    # Another service, which has no fairqueue, floods RabbitMQ.
    other = Celery(broker=os.environ["BROKER_URL"], backend=os.environ["STORE_URL"])
    running.enter_context(other)
    for _ in range(100):
        other.send_task("tasks.export", ["noisy"], ignore_result=True)
    last = other.send_task("tasks.export", ["quiet"])

    command = [sys.executable, "-m", "celery", "-A", "tasks", "worker", "-c", "2"]
    worker = running.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
    running.callback(worker.terminate)

    print(last.get(timeout=60), "is ready, through RabbitMQ")
    print(export.delay("direct").get(timeout=60), "is ready, straight through the store")
    print(fq.stats().queues["celery"].tenants["noisy"].queued, "of noisy's 100 tasks still wait")
    del last  # A result unsubscribes when it is collected, which needs its Redis.
