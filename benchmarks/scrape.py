"""A scrape and `status` with 100,000 backlogged tenants, beside the same with 100."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from celery import Celery

from benchmarks.rig import real_server
from fairqueue import FairQueue
from fairqueue._broker.publishing import Batch
from fairqueue._broker.tasks import NewTask

FEW, BATCH, SCRAPES = 100, 50, 15
MOST_SECONDS, MOST_SERIES, MOST_LINES, MOST_COLUMNS = 1, 2000, 40, 80
# The worst case for series: the policy names more tenants than the collector gives series to.
POLICY = {"tenants": {f"tenant-{number}": {"weight": 2} for number in range(500)}}
APP = """from celery import Celery
from fairqueue import FairQueue
app = Celery(broker={url!r})
fq = FairQueue(app, {policy!r})
"""


def seed(broker, numbers):
    for start in range(0, len(numbers), BATCH):
        batch = Batch()
        batch.add(
            [
                NewTask("celery", f"tenant-{number}", f"id-{number}", "work", b"x" * 200)
                for number in numbers[start : start + BATCH]
            ],
        )
        if verdict := batch.commit(broker):
            raise SystemExit(f"seeding was refused: {verdict}")


def scrape(url):
    """The seconds that each scrape took, and the last one's series."""
    opener, took = urllib.request.build_opener(urllib.request.ProxyHandler({})), []
    for _ in range(SCRAPES):
        began = time.perf_counter()
        with opener.open(url, timeout=60) as response:
            lines = response.read().decode().splitlines()
        took.append(time.perf_counter() - began)
    return took, [line for line in lines if not line.startswith("#")]


def measure(fq, url, tenants):
    """Prints the figures. Returns whether the targets are met at the full size."""
    medians = []
    for numbers in (range(FEW), range(FEW, tenants)):
        seed(fq._broker, numbers)
        took, series = scrape(url)
        if f'fairqueue_waiting_tenants{{queue="celery"}} {numbers.stop}.0' not in series:
            raise SystemExit("the exporter does not report the seeded tenants")
        medians.append(statistics.median(took))
        print(
            f"{numbers.stop:>9,} tenants: a scrape takes {medians[-1] * 1000:.0f} ms "
            f"(the slowest of {SCRAPES}: {max(took) * 1000:.0f} ms), and has {len(series):,} series"
        )
    print(f"Ratio of the medians: {medians[1] / medians[0]:.1f}")
    return max(took) < MOST_SECONDS and len(series) < MOST_SERIES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=100_000)
    tenants = max(FEW, parser.parse_args().tenants)
    command = [sys.executable, "-m", "fairqueue", "-A", "scraped"]
    with real_server() as server, tempfile.TemporaryDirectory() as folder:
        Path(folder, "scraped.py").write_text(APP.format(url=server.url, policy=POLICY))
        fq = FairQueue(Celery(broker=server.url), POLICY)
        options = {"cwd": folder, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*command, "exporter", "--port", "0"], **options) as exporter:
            try:
                is_met = measure(fq, exporter.stdout.readline().split()[-1], tenants)
            finally:
                exporter.terminate()
        status = subprocess.run([*command, "status"], check=True, **options).stdout
    lines = status.splitlines()
    columns = max(map(len, lines))
    print(f"\n{status}\n`status` has {len(lines)} lines, of at most {columns} columns")
    if not (is_met and len(lines) <= MOST_LINES and columns <= MOST_COLUMNS):
        raise SystemExit("A target was missed.")


if __name__ == "__main__":
    main()
