"""Real `celery worker` processes, and an app in this process that talks to them."""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import redis
from kombu import pools

from tests.support import nursery
from tests.support.tasks import build
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]
APP = "tests.support.app"


class Process:
    """A process in a group of its own, so that its children can be signalled with it."""

    def __init__(self, command, env, log, *, may_fork=False):
        self.log_path = log
        if may_fork and nursery.can_start(command):
            self.popen = nursery.start(command, env, log.parent, log, log)
            return
        with open(log, "w") as output:
            self.popen = subprocess.Popen(
                command,
                env=env,
                cwd=log.parent,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def signal_all(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def kill(self):
        self.signal_all(signal.SIGKILL)
        self.popen.wait()

    def stop(self):
        """A warm shutdown."""
        self.popen.terminate()
        return self.popen.wait(60)

    def wait_until_ready(self):
        wait_for(lambda: " ready." in self.log or self.popen.poll() is not None, 60)
        assert self.popen.poll() is None, self.log
        return self


class Fleet:
    """`url` is a Redis: the result backend, and the broker unless `setup` names another."""

    def __init__(self, url, folder, store=None):
        self.url, self.folder, self.store = url, Path(folder), store
        self.processes, self._apps = [], []
        self.settings = self.app = self.fq = self.tasks = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
            print(f"--- {process.log_path.name}\n{process.log[-6000:]}")
        for app in self._apps:
            # Results unsubscribe when they are collected, which must not outlive the server.
            if consumer := getattr(app.backend, "result_consumer", None):
                consumer.cancel_for = lambda task_id: None
            app.close()
        pools.reset()  # kombu keeps them for the whole process.
        gc.collect()

    def setup(
        self, policy=None, *, options=None, fair=True, backend=True, store=None, broker=None, **conf
    ):
        """Builds the app, and returns its tasks. `options` are Celery's, by task name."""
        self.settings = {
            "url": broker or self.url,
            "store": store or self.store,
            "backend": self.url if backend is True else backend or None,
            "policy": str(policy) if isinstance(policy, Path) else policy,
            "conf": conf,
            "options": options or {},
            "fair": fair,
        }
        self.app, self.fq, self.tasks = build(self.folder, self.settings)
        self._apps.append(self.app)
        return self.tasks

    @property
    def redis(self):
        return redis.Redis.from_url(self.url)

    def env(self, path=None, **settings):
        """`path` is a folder to import from before the checkout."""
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [path, str(ROOT)])),
            "C_FORCE_ROOT": "1",
            "FAIRQUEUE_TEST_FOLDER": str(self.folder),
            "FAIRQUEUE_TEST_SETTINGS": json.dumps(self.settings | settings),
        }

    def spawn(self, *python_arguments, **settings):
        log = self.folder / f"process-{len(self.processes)}.log"
        command = [sys.executable, *python_arguments]
        process = Process(command, self.env(**settings), log, may_fork=True)
        self.processes.append(process)
        return process

    def script(self, source, **settings):
        """Runs Python in another process, with `app`, `fq` and `tasks` at hand."""
        return self.spawn("-u", "-c", f"from {APP} import app, fq, tasks\n{source}", **settings)

    def worker(self, *options, slots=4, wait=True, **settings):
        """Starts a plain `celery worker`. `settings` replace this app's, such as `fair=False`."""
        name = f"w{len(self.processes)}@test"
        quick = ["--without-mingle", "--without-gossip", "-l", "INFO", "-n", name]
        command = ["-m", "celery", "-A", APP, "worker", "-c", str(slots), *quick, *options]
        process = self.spawn(*command, **settings)
        process.name = name
        return process.wait_until_ready() if wait else process

    def workers(self, count, *options, **settings):
        started = [self.worker(*options, wait=False, **settings) for _ in range(count)]
        return [process.wait_until_ready() for process in started]

    def run(self, module, *arguments):
        """Runs the `celery` or the `fairqueue` command on the app, to its end."""
        command = [sys.executable, "-m", module, "-A", APP, *arguments]
        return nursery.run(command, self.env(), self.folder, timeout=90)

    def release(self, name):
        (self.folder / f"{name}.released").touch()

    def record(self, event, **fields):
        """What the tasks noted, in order: "start" or "end" events that have these fields."""
        path = self.folder / "record.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        rows = (json.loads(line) for line in lines)
        return [row for row in rows if row["event"] == event and fields.items() <= row.items()]

    def starts(self, count=0, **fields):
        """The starts that have these fields, once there are at least `count`."""
        wait_for(
            lambda: len(self.record("start", **fields)) >= count, 60, f"{count} starts {fields}"
        )
        return self.record("start", **fields)

    def spans(self, **fields):
        """(start, end, tenant) of each run that reached its end."""
        ends = {(row["id"], row["pid"]): row["at"] for row in self.record("end")}
        return [
            (row["at"], ends[row["id"], row["pid"]], row["metadata"].get("tenant"))
            for row in self.record("start", **fields)
            if (row["id"], row["pid"]) in ends
        ]

    def queue(self, name="celery"):
        return self.fq.stats().queues[name]

    def drained(self, name="celery", timeout=60):
        """The queue's figures once nothing is left in it, with its account checked."""

        def empty():
            queue = self.queue(name)
            left = queue.queued + queue.scheduled + queue.running + queue.unreported
            return not left and queue

        queue = wait_for(empty, timeout, f"queue {name} to drain")
        assert_balanced(queue)
        return queue


def assert_balanced(queue):
    totals = queue.totals
    ended = sum(totals.finished.values()) + totals.expired + totals.revoked + totals.dead
    assert (
        totals.accepted == queue.queued + queue.scheduled + queue.running + ended + totals.ejected
    )


def most_at_once(spans):
    edges = sorted([(start, 1) for start, *_ in spans] + [(end, -1) for _, end, *_ in spans])
    most = running = 0
    for _, change in edges:
        running += change
        most = max(most, running)
    return most
