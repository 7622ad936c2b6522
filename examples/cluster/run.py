import contextlib
import os
import subprocess
import sys
import time

from celery import group
from servers import start, start_cluster, start_redis, wait_for

WORKER = sys.executable, "-m", "celery", "-A", "tasks", "worker", "-c7", "--without-mingle"

with contextlib.ExitStack() as stack:
    os.environ.update(BROKER_URL=start_redis(stack), STORE_URL=start_cluster(stack))
    from tasks import export, fq, weights

    for account in weights:
        group(export.s(account).set(ignore_result=True) for _ in range(1000)).delay()
    start(stack, *WORKER, stdout=subprocess.DEVNULL)
    wait_for(lambda: sum(fq.stats().queues["celery"].totals.finished.values()) >= 500)

    sent_at = time.time()
    print(f"A quiet tenant's task was done after {export.delay('quiet').get(30) - sent_at:.2f} s.")
    seconds = {account: fq.usage(account).worker_seconds for account in weights}
    for account, own in seconds.items():
        weight, share = weights[account]["weight"], own / sum(seconds.values())
        print(f"{account}, at weight {weight}, had {share:.0%} of the worker time.", flush=True)
    subprocess.run([sys.executable, "-m", "fairqueue", "-A", "tasks", "status"], check=True)
