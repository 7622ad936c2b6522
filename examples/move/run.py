import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from servers import start, start_cluster, start_redis, wait_for

ACCOUNTS, EVENTS = ("acme", "globex", "initech"), 100
WORKER = sys.executable, "-m", "celery", "-A", "tasks", "worker", "-c2", "--without-mingle"
FAIRQUEUE = sys.executable, "-m", "fairqueue", "-A", "tasks"

with contextlib.ExitStack() as stack:
    old, new = start_redis(stack), start_cluster(stack)
    events = Path(stack.enter_context(tempfile.TemporaryDirectory()), "events")
    events.touch()
    os.environ.update(BROKER_URL=old, EVENTS_FILE=str(events))
    on_new = os.environ | {"STORE_URL": new}
    from tasks import fq, handle

    def handled():
        return [line.split() for line in events.read_text().splitlines()]

    def send(numbers):
        for number in numbers:
            for account in ACCOUNTS:
                handle.delay(account, number)

    # The system as it was: one Redis, with an override and a backlog.
    old_worker = start(stack, *WORKER, "-n", "old", stdout=subprocess.DEVNULL)
    fq.set_tenant("acme", weight=2, quota="1000/month")
    send(range(EVENTS // 2))
    wait_for(handled)

    # Workers on the new store come first, and then the move. This producer has not switched.
    start(stack, *WORKER, "-n", "new", env=on_new, stdout=subprocess.DEVNULL)
    move = start(stack, *FAIRQUEUE, "move", "--to", new, "--follow", stdout=subprocess.PIPE)
    print(move.stdout.readline().decode(), end="")
    for number in range(EVENTS // 2, EVENTS):
        send([number])
        time.sleep(0.05)

    # The old producer is done. When nothing is left, stop the old worker and the move.
    for line in move.stdout:
        print(line.decode(), end="")
        if line.endswith(b"Nothing is left.\n"):
            old_worker.terminate()
            old_worker.wait()
            move.terminate()

    wait_for(lambda: len(handled()) >= EVENTS * len(ACCOUNTS))
    for account in ACCOUNTS:
        own = [row for row in handled() if row[0] == account]
        is_exact = [int(row[1]) for row in own] == list(range(EVENTS))
        stores = Counter(row[2] for row in own)
        print(f"{account}: {stores['old']} old, {stores['new']} new; once and in order: {is_exact}")
    sys.stdout.flush()
    subprocess.run([*FAIRQUEUE, "usage", "acme"], env=on_new, check=True)
