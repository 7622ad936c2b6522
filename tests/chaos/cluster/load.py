"""A live producer: a thread for each shard's tenants, and one for groups and fan-outs."""

import itertools
import random
import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from celery import group

from fairqueue._broker.sharding import DEFAULT_SHARDS
from tests.chaos.cluster.tasks import HOME_OF
from tests.support.clusters import tenant_on

SHARDS = range(DEFAULT_SHARDS)
TENANTS = [[tenant_on(shard, f"{letter}-") for letter in "abcd"] for shard in SHARDS]
WIDTH = 3
_SINGLES_A_SECOND, _BATCHES_A_SECOND = 50, 3
# On a busy machine it sends more slowly, so that the run still ends.
_MOST_UNFINISHED = 250


class Job(NamedTuple):
    name: str
    kind: str
    tenant: str
    shard: int
    key: str | None = None
    countdown: float | None = None


@dataclass
class Publish:
    # "task", "group" or "fan-out".
    form: str
    jobs: list[Job]
    then: Job | None = None
    began: float = field(default_factory=time.time)
    ended: float = 0
    # If it raised, it may or may not have been accepted.
    error: Exception | None = None

    @property
    def all_jobs(self):
        return [*self.jobs, self.then] if self.then else self.jobs


class Load:
    """It sends for as long as it is entered."""

    def __init__(self, fleet, label, seed):
        self.publishes, self._fleet, self._stop = [], fleet, threading.Event()
        self._names = map(f"{label}-{{}}".format, itertools.count())
        self._is_behind = False
        rate = _SINGLES_A_SECOND / len(SHARDS)
        plans = [(self._single, [shard], rate) for shard in SHARDS]
        plans.append((self._batch, SHARDS, _BATCHES_A_SECOND))
        self._threads = [
            threading.Thread(
                target=self._keep_sending,
                args=(random.Random(f"{seed} {label} {number}"), *plan),
                daemon=True,
            )
            for number, plan in enumerate(plans)
        ]
        self._threads.append(threading.Thread(target=self._watch_backlog, daemon=True))

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error):
        self._stop.set()
        for thread in self._threads:
            thread.join(60)
            assert not thread.is_alive(), "the producer is stuck"

    @property
    def sent(self):
        return sum(len(publish.all_jobs) for publish in self.publishes)

    def _watch_backlog(self):
        with open(self._fleet.folder / "record.jsonl") as record:
            record.read()
            ended = 0
            while not self._stop.wait(0.2):
                ended += record.read().count('"end"')
                accepted = sum(len(one.all_jobs) for one in self.publishes if not one.error)
                self._is_behind = accepted - ended > _MOST_UNFINISHED

    def _keep_sending(self, chance, make, shards, rate):
        while not self._stop.wait(chance.expovariate(rate)):
            if self._is_behind and chance.random() < 0.9:
                continue
            publish = make(chance, shards)
            try:
                self._send(publish, chance)
            except Exception as error:
                publish.error = error
            publish.ended = time.time()
            self.publishes.append(publish)

    def _job(self, chance, kind, shard):
        return Job(next(self._names), kind, chance.choice(TENANTS[shard]), shard)

    def _single(self, chance, shards):
        kind = chance.choice(["early", "late", "ordered", *HOME_OF, "early", "ordered"])
        job = self._job(chance, kind, shards[0])
        if kind == "ordered":
            job = job._replace(tenant=TENANTS[job.shard][0], key=chance.choice("xy"))
        elif chance.random() < 0.15:
            job = job._replace(countdown=1)
        return Publish("task", [job])

    def _batch(self, chance, shards):
        some = chance.sample(shards, 4)
        jobs = [
            self._job(chance, chance.choice(["early", "late"]), chance.choice(some))
            for _ in range(chance.randint(4, 14))
        ]
        if chance.random() < 0.5:
            return Publish("group", jobs)
        return Publish("fan-out", jobs, self._job(chance, "late", chance.choice(shards)))

    def _send(self, publish, chance):
        def signature(job):
            is_slow = job.kind in HOME_OF or job.key or publish.then
            seconds = chance.choice([0.1, 0.3] if is_slow else [0, 0.01, 0.1])
            task = self._fleet.app.tasks[job.kind].s(name=job.name, key=job.key, seconds=seconds)
            return task.set(tenant=job.tenant, countdown=job.countdown)

        signatures = [signature(job) for job in publish.jobs]
        if publish.then:
            then = signature(publish.then)
            self._fleet.fq.fan_out(signatures, width=WIDTH, then=then)
        else:
            (group(signatures) if publish.form == "group" else signatures[0]).delay()
