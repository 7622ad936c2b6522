"""An app on a virtual clock, its commands run in this process, and a worker stepped by hand."""

import json
import sys
import time
import types

import pytest
from click.testing import CliRunner
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from fairqueue._broker import leasing
from fairqueue._broker.figures import Figures
from fairqueue._cli import main
from fairqueue.monitoring import Collector

ODD_NAMES = [
    "a\"b'c\\",
    "two\nlines\r",
    "{x} {0} %s",
    "[bold]x[/nope] :smile:",
    "\x1b[31mred\x1b]0;t\x07\x9b",
    "\u202eright\udc80",
]


def is_inert(output):
    return output.replace("\n", "").isprintable()


def samples(text):
    """Each value by (name, *label values), in the order of the labels' names."""
    found = [
        (
            (sample.name.removeprefix("fairqueue_"), *dict(sorted(sample.labels.items())).values()),
            sample.value,
        )
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    ]
    assert len(dict(found)) == len(found), "a series appears twice"
    return dict(found)


class Desk:
    def __init__(self, fleet, module):
        self.fleet, self._module = fleet, module
        self.now = float(int(time.time()))
        self.leases, self._granted, self._figures = {}, 0, Figures()
        self._keeping = None

    def setup(self, policy=None, **conf):
        self.tasks = self.fleet.setup(policy, **conf)
        self.fq, self.broker = self.fleet.fq, self.fleet.fq._broker
        self._module.app = self.fleet.app
        self.broker.clock = lambda: self.now

    def send(self, tenant, count=1, **options):
        return [self.tasks.work.apply_async((tenant,), **options) for _ in range(count)]

    def flow_task(self, **options):
        """A task that is called with a tenant and a key, which `options` can name as "key"."""

        def job(account, key=None, amount=0):
            return account

        name = f"job{len(self.fleet.app.tasks)}"
        return self.fq.task(name=name, shared=False, tenant_from="account", **options)(job)

    def why(self, tenant="acme"):
        (reason,) = self.json("why", tenant)["queues"]
        assert self.run("why", tenant) == reason["message"] + "\n"
        return reason["waits_for"], reason["message"]

    def worker(self, queue="celery", slots=2, policy=None):
        """Shows a worker as alive for the rest of the test."""
        policy = policy or self.broker.policy()._fingerprint
        leasing.sweep(
            self.broker, leasing.WorkerInfo(queue, "w@test", slots, [queue], policy), 10**6
        )

    def keeping_worker(self, slots, queues=("celery",)):
        """Shows the worker that `start` steps as alive, and has it keep its queues' slots."""
        policy = self.broker.policy()
        info = leasing.WorkerInfo("w", "w@test", slots, list(queues), policy._fingerprint)
        leasing.sweep(self.broker, info, 10**6)
        self._keeping = leasing.Keeping(slots, [q for q in queues if q in policy._keeping_queues])
        leasing.keep_slots(self.broker, "w", self._keeping, 10**6)

    def start(self, count=1, queue="celery"):
        fetched = leasing.fetch(
            self.broker, "w", self._granted, count, [queue], keeping=self._keeping
        )
        for number, task in enumerate(fetched.tasks, self._granted):
            self.leases[leasing.lease_id("w", number)] = task
            self._figures.note_start(task, fetched.now_ms)
        self._granted += count
        self._figures.send(self.broker)
        return fetched.tasks

    def finish(self, outcome="succeeded", took_s=1, detail=""):
        took_us = int(took_s * 1e6)
        endings = [leasing.Ending(lease, outcome, took_us, detail) for lease in self.leases]
        leasing.fetch(self.broker, "w", 0, 0, ["celery"], endings, keeping=self._keeping)
        for task in self.leases.values():
            self._figures.note_busy(task, took_us)
            self._figures.note_end(task, outcome, took_us)
        self._figures.send(self.broker)
        self.leases = {}

    def run(self, *words, code=0, input=None):
        # With colour on, click strips no escape that a command lets through.
        options = {"input": input, "color": True, "env": {"COLUMNS": "80", "FORCE_COLOR": None}}
        result = CliRunner().invoke(
            main, ["-A", "desk_app", *words], catch_exceptions=False, **options
        )
        assert result.exit_code == code, result.output
        return result.output

    def json(self, *words, code=0):
        return json.loads(self.run(*words, "--json", code=code))

    def scrape(self, **options):
        registry = CollectorRegistry()
        registry.register(Collector(self.fq, **options))
        return generate_latest(registry).decode()


@pytest.fixture
def desk(fleet, monkeypatch):
    monkeypatch.setitem(sys.modules, "desk_app", module := types.ModuleType("desk_app"))
    return Desk(fleet, module)
