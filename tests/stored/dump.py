"""Writes a dump of Redis in today's layout, with something of everything that a release stores.

It holds plain commands, so that any server can load it, and times on a virtual clock.
"""

import base64
import contextlib
import json
import sys
import tempfile
from pathlib import Path

from celery import chord

from fairqueue._broker import admin, leasing, runs
from fairqueue._broker.broker import LAYOUT
from fairqueue._broker.leasing import Ending
from fairqueue._broker.local import local_server
from fairqueue._broker.rules import TaskFacts
from tests.support.fleet import Fleet

WRITTEN_AT = 1_700_000_000
POLICY = {
    "lease": "1s",
    "max_deliveries": 2,
    "resources": {"llm": {"limit": 1}},
    "plans": {"pro": {"weight": 4}},
    "tenants": {"metered": {"quota": "5/month", "rate": "10/day"}},
}


def fill(fleet):
    """Returns the ids that the test asks after."""
    tasks, broker = fleet.setup(POLICY, task_acks_late=True), fleet.fq._broker
    broker.clock, broker.facts = lambda: WRITTEN_AT, TaskFacts(acks_late=True)

    def start(number):
        return leasing.fetch(broker, "gone", number, 1, ["celery"]).tasks[0]

    def end(number, outcome):
        leasing.fetch(broker, "gone", 0, 0, [], [Ending(f"gone.{number}", outcome, 1000)])

    tasks.work.apply_async(("acme",), task_id="dead")
    for number in (0, 1):
        start(number)
        end(number, "lost")
    tasks.ask.apply_async(("leased",), task_id="leased")
    start(2)
    items = [tasks.add.s(number, 1).set(tenant="acme") for number in range(4)]
    run = fleet.fq.fan_out(items, width=1, then=tasks.echo.s().set(task_id="then"))
    runs.settle(broker, start(3).item, b"o1")
    end(3, "succeeded")

    tasks.work.apply_async(('odd {"é"} tenant',), task_id="queued", priority=5, compression="gzip")
    tasks.work.apply_async(("acme",), task_id="scheduled", countdown=60)
    tasks.work.apply_async(("acme",), task_id="expired", deadline="1m")
    tasks.work.apply_async(("acme",), task_id="revoked").revoke()
    tasks.work.apply_async(("metered",), task_id="metered", cost=4)
    chord([tasks.add.s(1, 1), tasks.add.s(2, 2)], tasks.total.s()).apply_async(task_id="chord")
    tasks.work.apply_async(("paused",), task_id="paused")
    admin.pause_tenant(broker, "paused", True)
    fleet.fq.set_tenant("acme", plan="pro", rate="100/s", max_queued="unlimited")
    return {"run": run.id}


def commands_for(redis, key):
    kind = redis.type(key).decode()
    if kind == "zset":
        pairs = redis.zrange(key, 0, -1, withscores=True)
        return [b"ZADD", key, *(word for m, score in pairs for word in (b"%.17g" % score, m))]
    if kind == "hash":
        return [
            b"HSET",
            key,
            *(word for pair in sorted(redis.hgetall(key).items()) for word in pair),
        ]
    if kind == "list":
        return [b"RPUSH", key, *redis.lrange(key, 0, -1)]
    return (
        [b"SADD", key, *sorted(redis.smembers(key))]
        if kind == "set"
        else [b"SET", key, redis.get(key)]
    )


def as_json(word):
    with contextlib.suppress(UnicodeDecodeError):
        return word.decode()
    return {"base64": base64.b64encode(word).decode()}


def main():
    path = Path(__file__).with_name(f"layout-{LAYOUT}.json")
    if path.exists():
        sys.exit(f"{path.name} exists, and a dump is never rewritten")
    with (
        local_server() as server,
        tempfile.TemporaryDirectory() as folder,
        Fleet(server.url, folder) as fleet,
    ):
        ids, redis = fill(fleet), fleet.redis
        keys = sorted(key for key in redis.scan_iter() if not key.startswith(b"_kombu"))
        commands = [[as_json(word) for word in commands_for(redis, key)] for key in keys]
    dump = {"written_at": WRITTEN_AT, "policy": POLICY, **ids, "commands": commands}
    path.write_text(json.dumps(dump, indent=1) + "\n")


if __name__ == "__main__":
    main()
