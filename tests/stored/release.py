"""Writes this release's samples, of one Redis and of a Cluster, with the state that keys, plans and
shards add to what `dump.py` has.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from celery import chord

from fairqueue._broker import runs
from fairqueue._broker.across.worker import Listeners, ShardedCalls
from fairqueue._broker.leasing import Ending
from fairqueue._broker.local import local_server
from fairqueue._broker.rules import TaskFacts
from fairqueue._broker.worker_calls import WorkerCalls
from tests.stored.dump import WRITTEN_AT, as_json, commands_for
from tests.support import flow_tasks
from tests.support.clusters import local_cluster
from tests.support.fleet import ROOT, Fleet

POLICY = {
    "lease": "1s",
    "queues": {"celery": {"max_queued": 100, "headroom": 1}},
    "tenants": {"metered": {"quota": "9/month"}},
}
OPTIONS = {"end_by": {"refund_on": ["failed"]}}


def set_up(fleet, policy, options):
    return flow_tasks.setup(fleet, policy, options=options, task_acks_late=True)


def fill(fleet):
    """Returns the id of its fan-out."""
    tasks, fq, broker = set_up(fleet, POLICY, OPTIONS), fleet.fq, fleet.fq._broker
    broker.clock, broker.facts = lambda: WRITTEN_AT, TaskFacts(acks_late=True)
    sharded = broker.is_sharded
    calls = ShardedCalls(broker, "gone", Listeners()) if sharded else WorkerCalls(broker, "gone")

    def start(number, free):
        for shard in broker.shards if sharded else ():
            calls.fetcher.turns("celery").wake(shard.number)
        return calls.fetch(number, free, ["celery"]).tasks

    items = [tasks.add.s(number, 1).set(tenant=f"t{number}") for number in range(4)]
    run = fq.fan_out(items, width=1, then=tasks.echo.s().set(task_id="then"))
    (item,) = start(0, 1)
    runs.settle(broker.of_tenant(item.tenant), item.item, b"o1")
    calls.fetch(1, 0, [], [Ending("gone.0", "succeeded", 1000)])
    if sharded:
        calls.shards.carry_letters()

    # The gone worker holds an item, the first of a key's tasks, and the one slot of a host.
    fq.set_resource("host", "slow", limit=1)
    for number in range(10):
        tasks.step.apply_async(("acme", "k", number), member="ann", task_id=f"step{number}")
    for tenant in ("acme", "globex", "globex"):
        tasks.visit.delay(tenant, "slow")
    assert len(start(1, 8)) == 3

    for revision in range(3):
        tasks.reindex.delay("acme", "doc", revision)
    tasks.end_by.apply_async(("metered", "error"), cost=4, task_id="refunded")
    tasks.spend.apply_async(("initech", "key", 10), {"tokens": 20}, task_id="spend")
    parts = [tasks.add.s(1, 1).set(tenant="t1"), tasks.add.s(2, 2).set(tenant="t2")]
    chord(parts, tasks.total.s()).apply_async(task_id="chord")
    return run.id


def write(path, server, store, client):
    if path.exists():
        sys.exit(f"{path.name} exists, and a sample is never rewritten")
    with tempfile.TemporaryDirectory() as folder, Fleet(server.url, folder, store) as fleet:
        run = fill(fleet)
        # The result backend knows the chord's size.
        backend = [commands_for(fleet.redis, key) for key in sorted(fleet.redis.keys("celery-*"))]
    stored = [commands_for(client, key) for key in sorted(client.keys("{fq*"))]
    sample = {"written_at": WRITTEN_AT, "policy": POLICY, "options": OPTIONS, "run": run}
    for name, commands in (("backend", backend), ("store", stored)):
        sample[name] = [list(map(as_json, command)) for command in commands]
    path.write_text(json.dumps(sample, separators=(",", ":")).replace("],[", "],\n[") + "\n")


def main():
    here = Path(__file__).parent
    name = re.search(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    with local_server() as server, local_server() as store:
        client = Fleet(store.url, here).redis
        write(here / f"release-{name}-redis.json", server, store.url, client)
    with local_server() as server, local_cluster(1) as cluster:
        write(here / f"release-{name}-cluster.json", server, cluster.url, cluster.nodes[0].redis)


if __name__ == "__main__":
    main()
