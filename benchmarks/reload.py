"""How long a busy worker pauses when a policy with many tenants is edited."""

import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from fairqueue._broker.local import local_server
from tests.support.fleet import Fleet
from tests.support.waiting import wait_for

TENANTS = 50_000


def save(path, weight):
    tables = (
        f'[tenants.t{n}]\nplan = "pro"\nweight = {n % 9 + 1}\nrate = "{n % 50 + 1}/s"\n'
        for n in range(TENANTS)
    )
    draft = path.with_suffix(".draft")
    draft.write_text(f"[plans.pro]\nweight = {weight}\n{''.join(tables)}")
    draft.replace(path)


def measure(pool):
    with local_server() as server, tempfile.TemporaryDirectory() as folder:
        path, fleet = Path(folder, "fairqueue.toml"), Fleet(server.url, folder)
        save(path, 1)
        # The producer has no policy, so that only the worker rereads the file.
        tasks = fleet.setup(backend=False)
        for _ in range(10_000):
            tasks.work.delay("acme", 0.01)
        worker = fleet.worker("-P", pool, slots=2, policy=str(path))
        try:
            fleet.starts(200)
            edited_at = time.time()
            save(path, 2)
            wait_for(lambda: "Reloaded the policy" in worker.log, 120)
            took_s = time.time() - edited_at
            fleet.starts(len(fleet.starts()) + 400)
        finally:
            worker.kill()
        gaps = (b["at"] - a["at"] for a, b in pairwise(fleet.starts()) if b["at"] > edited_at)
        print(
            f"{pool}: in force after {took_s:.1f} s, longest gap between starts {max(gaps):.2f} s"
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["prefork", "threads", "gevent"]:
        measure(name)
