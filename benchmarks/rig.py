"""One peer on an emptied Redis, with real workers; and how results are summed up."""

import atexit
import contextlib
import functools
import gc
import json
import os
import platform
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import celery
import redis

from benchmarks import peers
from fairqueue._broker.local import local_server
from tests.support import released

ROOT = Path(__file__).parents[1]
_AT = "fairqueue at "
_PUBLISH = """
import sys, time
from benchmarks.peers import peer
tenants, seconds = int(sys.argv[1]), float(sys.argv[2])
rest = (0, seconds) if seconds else ()
for count in sys.argv[3:]:
    began = time.perf_counter()
    for number in range(int(count)):
        peer.send(f"tenant{number % tenants}", *rest)
print(time.perf_counter() - began)
"""


def peers_at(commit):
    """That commit's fairqueue as a peer, or none in a clone that lacks it."""
    return [_AT + commit] if released.is_in_history(commit) else []


EARLIER = peers_at(released.LAYOUT_1)


@functools.cache
def _install(commit):
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return released.install(folder, commit)


@contextlib.contextmanager
def real_server(*options):
    with local_server(options) as server:
        if server.is_embedded:
            sys.exit("The benchmarks need redis-server on the PATH")
        version = redis.Redis.from_url(server.url).info()["redis_version"]
        print(
            f"{os.cpu_count()} cores, Python {platform.python_version()}, Redis {version}, "
            f"Celery {celery.__version__}",
            flush=True,
        )
        yield server


def wait_for(condition, timeout_s=90, every_s=0.02):
    gives_up_at = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > gives_up_at:
            raise TimeoutError(f"gave up on {condition}")
        time.sleep(every_s)


class Rig:
    def __init__(self, server, peer, **settings):
        # Only its other processes run an earlier release.
        commit = peer.partition(_AT)[2]
        peer, path = (peers.FAIRQUEUE, _install(commit)) if commit else (peer, None)
        self._folder = tempfile.TemporaryDirectory()
        self.record = Path(self._folder.name, "record")
        self.redis = redis.Redis.from_url(server.url)
        self.redis.flushall()
        self._settings = {"peer": peer, "url": server.url, "record": str(self.record), **settings}
        self.peer = peers.build(**self._settings)
        self._workers, self._path = [], path

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for worker in self._workers:
            os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
        gc.collect()
        self._folder.cleanup()

    def _process_options(self, **settings):
        env = {"FAIRQUEUE_BENCHMARK": json.dumps(self._settings | settings), "C_FORCE_ROOT": "1"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [self._path, str(ROOT)]))
        return {"env": os.environ | env, "cwd": self._folder.name}

    def publish_elsewhere(self, count, warm_up=0, tenants=100, seconds=0):
        """From a process of its own. Returns the seconds that `count` took."""
        command = [sys.executable, "-c", _PUBLISH, *map(str, (tenants, seconds, warm_up, count))]
        return float(subprocess.check_output(command, **self._process_options()))

    def start_worker(self, slots=4, pool="prefork", **settings):
        if self._settings["peer"] == peers.DRAMATIQ:
            command = ["dramatiq", "benchmarks.peers", "--processes", str(slots), "--threads", "1"]
        else:
            command = ["celery", "-A", "benchmarks.peers", "worker", "-c", str(slots), "-P", pool]
            command += ["--without-mingle", "-l", "ERROR"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._workers.append(
            subprocess.Popen(
                [sys.executable, "-m", *command],
                **self._process_options(**settings),
                start_new_session=True,
                **quiet,
            )
        )
        return self._workers[-1]

    def start_idle_worker(self, **options):
        """A worker that has run a few tasks, and has nothing left to do."""
        worker = self.start_worker(**options)
        if self._path:
            self.publish_elsewhere(8)
        for count in range(1, 9):
            if not self._path:
                self.peer.send("warm-up")
            self.wait_for_runs(count)
        self.record.write_bytes(b"")
        return worker

    def runs(self):
        """(tenant, note, when it ended) for each task that has run."""
        rows = (line.split() for line in self.record.read_text().split("\n")[:-1])
        return [(tenant, float(note), float(at)) for tenant, note, at in rows]

    def wait_for_runs(self, count):
        wait_for(lambda: self.record.read_bytes().count(b"\n") >= count, every_s=0.1)
        return self.runs()


def spread(values, digits=2):
    figures = statistics.median(values), min(values), max(values)
    return "{} ({} to {})".format(*(f"{figure:,.{digits}f}" for figure in figures))


def take_turns(measure, names, rounds):
    """Measures each in turn, round after round. Returns each one's results."""
    results = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(measure(name))
    return results


def report(title, results, digits=0):
    """Ratios are the first's figure to each other's, in the same round."""
    first = next(iter(results.values()))
    print(f"\n{title}: median (least to most) of {len(first)}")
    for name, values in results.items():
        ratios = [ours / theirs for ours, theirs in zip(first, values, strict=True)]
        ratio = "" if values is first else f"ratio {spread(ratios)}"
        print(f"  {name:<32}{spread(values, digits):<34}{ratio}", flush=True)


def compare(title, measure, names, rounds, digits=0):
    report(title, take_turns(measure, names, rounds), digits)
