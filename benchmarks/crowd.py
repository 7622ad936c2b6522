"""A large store with some of everything in it, for `benchmarks.console`."""

import contextlib
import itertools
import threading
import time

from celery import Celery

from fairqueue import FairQueue
from fairqueue._broker import changes, history, leasing, reports
from fairqueue._broker.figures import Figures
from fairqueue._broker.leasing import Ending, WorkerInfo
from fairqueue._broker.publishing import Batch
from fairqueue._broker.tasks import NewTask

QUEUE, WORKERS, SLOTS = "celery", 4, 32
POLICY = {
    # Nothing lapses during a run, and by the time that the store is full, most tenants are late.
    "lease": "1h",
    "queues": {QUEUE: {"max_queued": 10**8, "alert_age": "5s"}},
    "defaults": {"max_queued": "unlimited", "quota": "100000000/month"},
    "resources": {"host": {"limit": 2}},
}


def _kinds(tenants):
    """For each kind of task: its share of them all, and the fields of its nth."""
    later_ms = round(time.time() + 7200) * 1000

    def on_host(key):
        return {"resources": "host", "flow": {"keys": {"host": key}}}

    return {
        "long": (0.3, lambda n: {"tenant": "long"}),
        "members": (0.1, lambda n: {"tenant": "team", "member": f"member{n // 10}"}),
        "keys": (0.05, lambda n: {"tenant": "hooks", **on_host(f"host{n // 5}")}),
        "one key": (
            0.025,
            lambda n: {"tenant": f"tenant{n % min(tenants, 50)}", **on_host("slow")},
        ),
        "ordered": (0.025, lambda n: {"tenant": "orders", "flow": {"order": f"order{n // 5}"}}),
        "scheduled": (0.1, lambda n: {"tenant": f"tenant{n // 10 % tenants}", "eta_ms": later_ms}),
        "small": (0.4, lambda n: {"tenant": f"tenant{n // 4 % tenants}"}),
    }


class Crowd:
    """The real scripts fill it, and simulated workers hold its running tasks."""

    def __init__(self, url):
        self.fq = FairQueue(Celery("crowd", broker=url), POLICY)
        self._broker, self._leases = self.fq._broker, itertools.count(step=SLOTS)
        self._numbers = itertools.count()
        self._running = {f"w{number}": {} for number in range(WORKERS)}
        # For each kind of task, the id of one that is far back.
        self.ids = {}

    def fill(self, tasks, tenants, dead):
        self._fill_history()
        self._publish("dead", dead, lambda n: {"tenant": f"tenant{n % tenants}"})
        held = {}
        while held := self._fetch("w0", [Ending(lease, "undecodable") for lease in held]):
            pass
        for number in itertools.count():
            if not reports.take(self._broker, QUEUE, str(number), str(number - 1)):
                break
        for kind, (share, fields_of) in _kinds(tenants).items():
            self._publish(kind, round(tasks * share), fields_of)
        for number in range(min(tenants, 500)):
            self.fq.set_tenant(f"tenant{number}", weight=2)
            changes.note(self._broker, "benchmark", f"Set the weight of tenant{number} to 2.")
        for _ in range(10):
            for worker in self._running:
                self._turn_over(worker)
        self.ids["running"] = next(iter(self._running["w0"].values())).task_id

    def _fill_history(self):
        clock, now = self._broker.clock, time.time()
        for ago_s in (*range(86_400, 3600, -120), *range(3600, 0, -5)):
            self._broker.clock = lambda at=now - ago_s: at
            if ago_s == 86_400:
                self._publish("dead", 1, lambda n: {"tenant": "first"})
            history.sample(self._broker, QUEUE)
        self._broker.clock = clock

    def _publish(self, kind, count, fields_of):
        for first in range(0, count, 1000):
            ids = {n: f"{next(self._numbers):036}" for n in range(first, min(count, first + 1000))}
            batch = Batch(whole=True)
            batch.add(
                NewTask(
                    QUEUE, task_id=one, name="job", payload=b"x" * 150, kept=100, **fields_of(n)
                )
                for n, one in ids.items()
            )
            assert batch.commit(self._broker) is None
            # Not the very last, since a list is quick to search from either end.
            if first <= (far_back := count * 2 // 3):
                self.ids[kind] = ids.get(far_back)

    def _fetch(self, worker, endings):
        first = next(self._leases)
        tasks = leasing.fetch(self._broker, worker, first, SLOTS, [QUEUE], endings).tasks
        return {leasing.lease_id(worker, n): task for n, task in enumerate(tasks, first)}

    def _turn_over(self, worker):
        held, figures = self._running[worker], Figures()
        for task in held.values():
            figures.note_busy(task, 20_000)
            figures.note_end(task, "succeeded", 20_000)
        figures.send(self._broker)
        self._running[worker] = self._fetch(
            worker, [Ending(it, "succeeded", 20_000) for it in held]
        )

    def _beat(self):
        for worker in self._running:
            info = WorkerInfo(worker, f"{worker}@host", SLOTS, [QUEUE], "")
            leasing.sweep(self._broker, info, 15, held=SLOTS)

    @contextlib.contextmanager
    def workers_alive(self):
        stop = threading.Event()

        def keep_beating():
            while not stop.wait(1):
                self._beat()

        self._beat()
        (thread := threading.Thread(target=keep_beating)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
