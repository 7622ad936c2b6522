"""The desk of `tests/cli`, whose worker is stepped by hand over every shard."""

import sys
import types

import pytest

from fairqueue._broker import leasing, mail
from fairqueue._broker.across.worker import Listeners, ShardedCalls
from fairqueue._broker.worker_calls import WorkerCalls
from tests.cli.desk import Desk


class ShardedDesk(Desk):
    """It works on a single Redis too, and several can stand side by side."""

    def __init__(self, fleet, module=None):
        super().__init__(fleet, module or types.ModuleType("desk_app"))

    def setup(self, policy=None, **conf):
        super().setup(policy, **conf)
        self._calls, self._has_letters = WorkerCalls(self.broker, "w"), False
        if self.broker.is_sharded:
            self._calls = ShardedCalls(self.broker, "w", Listeners(on_letters=self._note_letters))

    def run(self, *words, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "desk_app", self._module)
            return super().run(*words, **options)

    def worker(self, queue="celery", slots=2, policy=None):
        self._show(slots, [queue], policy or self.broker.policy()._fingerprint)

    def keeping_worker(self, slots, queues=("celery",)):
        policy = self.broker.policy()
        self._show(slots, list(queues), policy._fingerprint)
        self._keeping = leasing.Keeping(slots, [q for q in queues if q in policy._keeping_queues])
        self._calls.keep_slots(self._keeping, 10**6)

    def start(self, count=1, queue="celery"):
        """Fetches until it has that many, or the shards have nothing more to tell each other."""
        started = []
        while len(started) < count:
            has_news = self._settle(queue)
            first, free = self._granted, min(count - len(started), leasing.CALL_LEASES)
            fetched = self._calls.fetch(first, free, [queue], keeping=self._keeping)
            for number, task in enumerate(fetched.tasks, first):
                self.leases[leasing.lease_id("w", number)] = task
                self._figures.note_start(task, fetched.now_ms)
            started, self._granted = started + fetched.tasks, first + free
            if not (self._settle(queue) or has_news or fetched.tasks or fetched.again_in_s == 0):
                break
        self._figures.send(self.broker)
        return started

    def finish(self, outcome="succeeded", took_s=1, detail="", only=lambda task: True):
        took_us = int(took_s * 1e6)
        for lease, task in list(self.leases.items()):
            if only(task):
                ending = leasing.Ending(lease, outcome, took_us, detail)
                self._calls.fetch(0, 0, [task.queue], [ending], keeping=self._keeping)
                self._figures.note_busy(self.leases.pop(lease), took_us)
                self._figures.note_end(task, outcome, took_us)
        self._settle("celery")
        self._figures.send(self.broker)

    def _note_letters(self):
        self._has_letters = True

    def _show(self, slots, queues, policy):
        for shard in self.broker.shards:
            leasing.sweep(shard, leasing.WorkerInfo("w", "w@test", slots, queues, policy), 10**6)

    def _settle(self, queue):
        """Carries the letters, and looks at every shard. Returns whether there were any."""
        if not self.broker.is_sharded:
            return False
        had_any, self._has_letters = self._has_letters, False
        self._calls.shards.carry_letters()
        had_any |= mail.carry_all(self.broker)
        for shard in self.broker.shards:
            self._calls.fetcher.survey(shard.number, [queue], self._keeping)
        assert not self._calls.shards.down
        return had_any or self._has_letters
