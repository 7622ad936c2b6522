"""How close `fq.find(id).starts_in` comes to the real wait, on real workers under steady loads.

Each task is looked up once, as soon as it is sent. Its real wait is from then to its first line.
A task with no estimate is a miss, and a short wait is judged as strictly as a long one.
"""

import argparse
import contextlib
import math
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import redis

from benchmarks import steady
from benchmarks.rig import ROOT, real_server
from fairqueue._demo.processes import Processes, wait

WARM_UP_S, LONGEST_DRAIN_S = 10, 20


class Promise(NamedTuple):
    at: float
    starts_in: float | None


class Run:
    """All the loads at once. A task takes from half to one and a half times its sender's mean."""

    def __init__(self, url, loads):
        (self.app, self.fq), self._redis = steady.build(url), redis.Redis.from_url(url)
        self._draw = random.Random(0)
        self._lines = [(load, sender) for load in loads for sender in steady.LOADS[load]]
        self._next_at = {line: 0 for line in self._lines if line[1].per_s}
        self._line_of, self._promises, self._started_at = {}, {}, {}

    def send_backlogs(self):
        for line in self._lines:
            for _ in range(line[1].backlog):
                self._send(line, asks=False)

    def _send(self, line, asks):
        load, sender = line
        seconds = sender.mean_s * self._draw.uniform(0.5, 1.5)
        options = {"queue": sender.queue or load, "tenant": sender.tenant, "member": sender.member}
        task_id = self.app.tasks[sender.task].apply_async([seconds], **options).id
        self._line_of[task_id] = line
        if asks:
            asked_at, found = time.time(), self.fq.find(task_id)
            if found and found.state != "running":
                self._promises[task_id] = Promise(asked_at, found.starts_in)

    def keep_up(self, seconds, asks=False, until=lambda: False):
        ends_at = time.time() + seconds
        while (now := time.time()) < ends_at and not until():
            for line, at in self._next_at.items():
                if at <= now:
                    self._next_at[line] = now + self._draw.expovariate(line[1].per_s)
                    self._send(line, asks)
            if popped := self._redis.blpop([steady.STARTS], 0.05):
                task_id, at = popped[1].decode().split()
                self._started_at[task_id] = float(at)
                if (line := self._line_of[task_id])[1].backlog:
                    self._send(line, asks)

    def have_all_started(self):
        return self._promises.keys() <= self._started_at.keys()

    def results(self):
        """For each sender: (estimate, real wait). One that never started waited for ever."""
        pairs = {line: [] for line in self._lines}
        for task_id, (at, starts_in) in self._promises.items():
            real_s = self._started_at.get(task_id, math.inf) - at
            pairs[self._line_of[task_id]].append((starts_in, real_s))
        return pairs


def show(title, pairs):
    if not pairs:
        print(f"  {title:<26}{0:>6}")
        return
    known = [(said, real) for said, real in pairs if said is not None]
    close = sum(real / 2 <= said <= real * 2 for said, real in known)
    ratio = statistics.median([said / real for said, real in known] or [math.nan])
    print(
        f"  {title:<26}{len(pairs):>6}{close / len(pairs):>11.1%}"
        f"{1 - len(known) / len(pairs):>13.1%}"
        f"{statistics.median(real for _, real in pairs):>12.2f} s{ratio:>16.2f}"
    )


def report(results):
    print(
        f"\n  {'load and sender':<26}{'tasks':>6}{'within 2x':>11}{'no estimate':>13}"
        f"{'median wait':>14}{'estimate/wait':>16}"
    )
    by_load = defaultdict(dict)
    for (load, sender), pairs in results.items():
        by_load[load][" ".join(filter(None, [sender.tenant, sender.member]))] = pairs
    for load, senders in by_load.items():
        show(load, [pair for pairs in senders.values() for pair in pairs])
        for name, pairs in senders.items():
            show(f"  {name}", pairs)
    show("all (the target is 90%)", [pair for pairs in results.values() for pair in pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"any of: {', '.join(steady.LOADS)}")
    parser.add_argument("--seconds", type=float, default=35, help="for which tasks are looked up")
    options = parser.parse_args()
    if unknown := set(options.only) - steady.LOADS.keys():
        parser.error(f"no such load: {', '.join(sorted(unknown))}")
    loads = list(dict.fromkeys(options.only or steady.LOADS))
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(real_server())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = Processes(folder, stack, FAIRQUEUE_STEADY_BROKER=server.url, PYTHONPATH=str(ROOT))
        for load in loads:
            queues = ",".join({sender.queue or load for sender in steady.LOADS[load]})
            own = ("-Q", queues, "-n", f"{load}@steady", "-c", str(steady.SLOTS))
            workers.start_worker(load, "benchmarks.steady", *own)
        run = Run(server.url, loads)
        wait([workers], lambda: len(run.fq.stats().workers) == len(loads), "its workers")
        run.send_backlogs()
        run.keep_up(WARM_UP_S)
        run.keep_up(options.seconds, asks=True)
        run.keep_up(LONGEST_DRAIN_S, until=run.have_all_started)
        workers.check()
    report(run.results())


if __name__ == "__main__":
    main()
