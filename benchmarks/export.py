"""The peak memory of `fairqueue usage` with 100,000 tenants, beside the same with 1,000."""

import argparse
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import redis
from celery import Celery

from benchmarks.rig import real_server
from fairqueue import FairQueue
from fairqueue._broker.publishing import Batch
from fairqueue._broker.tasks import NewTask

FEW, BATCH = 1000, 50
# Keeping 100,000 rows, even as bare lines, would take about twice this.
MOST_GROWTH_MB = 5
FORMATS = {"table": [], "CSV": ["--csv"], "JSON": ["--json"]}
APP = """from celery import Celery
from fairqueue import FairQueue
app = Celery(broker={url!r})
fq = FairQueue(app)
"""
# A child's peak starts at its parent's size, so a small process starts the command.
LAUNCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[2:], check=True, stdout=open(sys.argv[1], "wb"))
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def seed(broker, numbers, days):
    """Each tenant sends a task on each of these days."""
    for day in days:
        broker.clock = day.timestamp
        for start in range(0, len(numbers), BATCH):
            batch = Batch()
            batch.add(
                [
                    NewTask("celery", f"org-{number}", f"{day:%d}-{number}", "work", b"", cost=2.5)
                    for number in numbers[start : start + BATCH]
                ],
            )
            if verdict := batch.commit(broker):
                raise SystemExit(f"seeding was refused: {verdict}")


def export(client, folder, words, tenants):
    """The command's peak in MB, its seconds, and the milliseconds of each of its scripts."""
    client.slowlog_reset()
    command = [sys.executable, "-m", "fairqueue", "-A", "billed", "usage", *words]
    began = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", LAUNCHER, "output", *command], cwd=folder)
    took_s = time.perf_counter() - began
    if (rows := Path(folder, "output").read_bytes().count(b"org-")) != tenants:
        raise SystemExit(f"the export has {rows:,} tenants, not {tenants:,}")
    entries = client.execute_command("SLOWLOG", "GET", 200_000)
    scripts = sorted(row[2] / 1000 for row in entries if row[3][0].startswith((b"FCALL", b"EVAL")))
    return int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6, took_s, scripts or [0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=100_000)
    tenants = max(FEW, parser.parse_args().tenants)
    last = datetime.now(timezone.utc).replace(day=1, hour=12) - timedelta(1)
    month = [last.replace(day=day) for day in range(1, last.day + 1)]
    peaks = {name: [] for name in FORMATS}
    with real_server() as server, tempfile.TemporaryDirectory() as folder:
        Path(folder, "billed.py").write_text(APP.format(url=server.url))
        broker = FairQueue(Celery(broker=server.url))._broker
        client = redis.Redis.from_url(server.url)
        client.set_response_callback("SLOWLOG", lambda reply: reply)
        client.config_set("slowlog-log-slower-than", 50)
        client.config_set("slowlog-max-len", 200_000)
        print(f"The first {FEW:,} tenants were busy on each day of the month, and the rest on one.")
        for numbers, days in ((range(FEW), month), (range(FEW, tenants), [last])):
            seed(broker, numbers, days)
            for name, words in FORMATS.items():
                words = ["--month", f"{last:%Y-%m}", *words]
                peak_mb, took_s, scripts = export(client, folder, words, numbers.stop)
                peaks[name].append(peak_mb)
                print(
                    f"{numbers.stop:>9,} tenants as {name:<6}peak {peak_mb:.1f} MB,"
                    f" {took_s:4.1f} s; longest script {scripts[-1]:.1f} ms"
                    f" (99th percentile {scripts[len(scripts) * 99 // 100]:.1f})",
                    flush=True,
                )
    growth_mb = max(many - few for few, many in peaks.values())
    print(f"The peak grows by at most {growth_mb:.1f} MB")
    if growth_mb > MOST_GROWTH_MB:
        raise SystemExit("A target was missed.")


if __name__ == "__main__":
    main()
