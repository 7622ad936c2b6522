"""One history is played on a single Redis and on a Cluster, and every way to read it must agree.

Each tenant is held by its own `max_running` and its own keys, so what starts does not depend on the
order of fetches.
"""

import base64
import contextlib
import dataclasses
import json
import random
from collections import Counter
from itertools import chain
from unittest import mock

import pytest

from fairqueue import Refused, Use
from fairqueue._broker import calling, directory, history, limits, listing, resource_figures
from fairqueue._broker.local import local_server
from fairqueue._broker.names import Copy
from fairqueue._errors import utc_time
from tests.cli.desk import samples
from tests.cluster.desks import ShardedDesk
from tests.console.reader import Reader, share_no_readings
from tests.support.fleet import Fleet
from tests.support.servers import PROGRAM
from tests.support.virtual import EPOCH

pytestmark = pytest.mark.real_redis

TENANTS = [f"org{number}" for number in range(28)] + ["a b/é", "{x}"]
POLICY = {
    "lease": "1h",
    "defaults": {"max_running": 2},
    "plans": {"pro": {"weight": 3, "quota": "500/day", "alert_age": "20s"}},
    "tenants": {"org1": {"plan": "pro"}, "org8": {"alert_age": "never"}, "idle": {"weight": 2}},
    "queues": {"celery": {"alert_age": "30s"}},
    "resources": {"host": {"limit": 1}, "llm": {"limit": 2}},
}


def play(desk):
    desk.now = EPOCH
    desk.setup(POLICY, backend=False)
    fq, chance = desk.fq, random.Random(7)
    jobs = [
        desk.flow_task(),
        desk.flow_task(member_from="key"),
        desk.flow_task(ordered_by="key"),
        desk.flow_task(resource=Use("host", key_from="account")),
    ]
    fq.set_tenant("org3", plan="pro", member_max_running=1)
    fq.set_tenant("org4", max_queued=2)
    fq.set_tenant("dormant", weight=5)
    fq.set_resource("host", "org5", limit=2)
    fq.set_resource("llm", limit=3)
    for turn in range(6):
        for number in range(60):
            desk.now += 0.01
            tenant = TENANTS[number % len(TENANTS)]
            job = jobs[TENANTS.index(tenant) % len(jobs)]
            options = {"task_id": f"t{turn}-{number}", "queue": "celery"}
            if chance.random() < 0.15:
                options["eta"] = utc_time(EPOCH + 500 + chance.randrange(10**6) / 1000)
            elif chance.random() < 0.1 and job is not jobs[-1]:
                options["queue"] = "bulk"
            with contextlib.suppress(Refused), mock.patch("time.time", lambda: desk.now):
                job.apply_async((tenant, f"k{chance.randrange(3)}"), **options)
        desk.now += 10
        for outcome in ("succeeded", "failed", "undecodable"):
            ending = set(chance.sample(TENANTS, 6))
            desk.finish(outcome, 1 + turn, only=lambda task, of=ending: task.tenant in of)
        desk.start(1000)
        desk.worker(slots=100)
    fq.pause(tenant="org6")
    fq.refund("org1", 3)
    fq._publisher.refusals.flush()
    for number in range(4):
        limits.enter(desk.broker, Copy("llm"), limits.caller_name("p", number, 0))
    desk.now += 3


@contextlib.contextmanager
def played(cluster, folder, prefix):
    with (
        local_server(program=PROGRAM) as server,
        Fleet(server.url, folder) as single,
        Fleet(server.url, folder, f"{cluster.url}?global_keyprefix={prefix}:") as sharded,
    ):
        made = ShardedDesk(single), ShardedDesk(sharded)
        for desk in made:
            play(desk)
        yield made


@pytest.fixture(scope="module")
def desks(shared_cluster, tmp_path_factory):
    shared_cluster.flush()
    with played(shared_cluster, tmp_path_factory.mktemp("reading"), "reading") as made:
        yield made


@pytest.fixture
def desks_to_change(shared_cluster, tmp_path):
    with played(shared_cluster, tmp_path, tmp_path.name) as made:
        yield made


def agreed(desks, read):
    single, sharded = map(read, desks)
    assert sharded == single
    return sharded


def stats_of(desk):
    return desk.fq.stats().model_dump(exclude={"shards"})


def all_tasks(desk, limit=1000, **wanted):
    found = desk.fq.tasks(limit=limit, **wanted)
    while page := found and desk.fq.tasks(limit=limit, after=found[-1], **wanted):
        found += page
    return found


def by_id(tasks):
    assert len({task.id for task in tasks}) == len(tasks)
    return {task.id: task for task in tasks}


def test_the_stats_and_the_metrics(desks):
    stats = agreed(desks, stats_of)
    queue = stats["queues"]["celery"]
    assert len(queue["tenants"]) == len(TENANTS)
    for figure in ("held", "scheduled", "running", "late", "never_late_tenants"):
        assert queue[figure], figure
    assert queue["waiting"]["resource"] and queue["waiting"]["order"] and stats["dead"]
    assert stats["resources"]["llm"]["waiting_callers"] == 1
    assert stats["resources"]["host"]["busy_keys"] > 3
    assert [desk.fq.stats().shards for desk in desks] == [0, 16]
    agreed(desks, lambda desk: samples(desk.scrape(tenants=50)) | {("shards",): None})
    worst = agreed(desks, lambda desk: desk.json("status", "--tenants", "1")["queues"]["celery"])
    assert list(worst["tenants"]) == [queue["worst_tenant"]]


@pytest.mark.parametrize("limit", [7, 1000])
def test_lists_of_tasks(desks, limit):
    tasks = agreed(desks, lambda desk: by_id(all_tasks(desk, limit)))
    assert {task.state for task in tasks.values()} == set(listing.STATES)
    for wanted in (
        {"state": "dead"},
        {"state": "scheduled"},
        {"tenant": "org8", "state": "queued"},
    ):
        assert agreed(desks, lambda desk, wanted=wanted: all_tasks(desk, limit, **wanted))
    name = next(iter(tasks.values())).name
    assert agreed(desks, lambda desk: by_id(all_tasks(desk, limit, name=name, queue="celery")))


def test_each_tenant_and_single_tasks(desks):
    for tenant in [*TENANTS[:8], *TENANTS[-2:], "idle"]:
        agreed(desks, lambda desk, it=tenant: (desk.fq.why(it), desk.fq.usage(it)))
    ids = [f"t{turn}-{number}" for turn in (0, 4) for number in range(0, 60, 5)]

    def found(desk):
        tasks = filter(None, map(desk.fq.find, ids))
        return [dataclasses.replace(task, starts_in=None, message="") for task in tasks]

    assert len({task.waits_for for task in agreed(desks, found)}) > 2


@pytest.mark.parametrize(
    "command",
    [
        "usage --csv",
        "usage org1",
        "tenant show",
        "tenant show org3",
        "dead list --limit 5",
        "dead list --json",
        "resource show",
        "resource show host --keys 100 --json",
        "resource show host --key org5",
        "validate",
    ],
)
def test_commands(desks, command):
    def output(desk):
        text = desk.run(*command.split())
        return json.loads(text) if "--json" in command else text

    assert agreed(desks, output)


def test_status_and_check(desks):
    single, sharded = (set(desk.run("status", "--tenants", "50").splitlines()) for desk in desks)
    assert single ^ sharded == {"The store is a Cluster of 16 shards."}
    agreed(desks, lambda desk: desk.run("check", code=2))


def test_the_history(desks):
    for seconds in (30, 600, 86400):
        assert agreed(desks, lambda desk, it=seconds: history.read(desk.broker, "celery", it))


def test_the_console(desks, monkeypatch):
    share_no_readings(monkeypatch)
    for module in ("tasks", "tenants"):
        monkeypatch.setattr(f"fairqueue._console.pages.{module}.SEARCH_S", 60)
    readers = [Reader(desk.fq) for desk in desks]
    dead = desks[0].fq.tasks(state="dead")[0].id
    for link in (
        *("/queues", "/dead", "/resources", "/resource?name=host", "/resource?name=llm"),
        *("/workers", "/policy", "/members?tenant=org1&queue=celery", f"/task?id={dead}"),
        *("/tenants?list=all", "/tenants?q=org2", "/purge?queue=celery", "/retry-all"),
        "/tasks?state=scheduled",
    ):
        agreed(readers, lambda reader, link=link: reader.open(link).text)
    agreed(readers, lambda reader: reader.get().texts("#verdict, #notes, #queues, .chart"))
    agreed(readers, lambda reader: reader.get("find", q="org3").texts("h1, #settings"))
    for page, query in (("tasks", {}), ("tenants", {"list": "overridden"})):
        rows = (reader.all_pages(page, "tbody tr", **query) for reader in readers)
        assert agreed(rows, lambda pages: sorted(chain(*pages)))
    assert [reader.get().texts("#store") for reader in readers] == [[], ["Cluster of 16 shards"]]


def test_small_pages_of_tenants_and_keys(desks):
    broker, names, cursor = desks[1].broker, [], ""
    while cursor is not None:
        page, cursor = directory.page(broker, "", 4, cursor, 0)
        names += page
    assert sorted(names) == sorted([*TENANTS, "idle", "dormant"])

    def keys(desk):
        pages = (resource_figures.busy_keys(desk.broker, "host", at, 2) for at in range(0, 30, 2))
        return sorted(chain(*pages))

    assert len(agreed(desks, keys)) > 3


@pytest.mark.parametrize("shard", [16, -1, "1", 1.0, True, None, [1]])
def test_a_cursor_that_names_no_shard(desks, shard):
    cursor = base64.urlsafe_b64encode(json.dumps([1, "celery", "", shard]).encode()).decode()
    reader = Reader(desks[1].fq)
    assert "not a place" in reader.get("tasks", 400, after=cursor).text
    assert "not a place" in reader.get("tenants", 400, list="all", after=f"1.0.0-{shard}6").text


def test_what_a_reading_costs(desks, monkeypatch):
    calls, call = Counter(), calling.call

    def counting(client, *words):
        calls[client.server] += 1
        return call(client, *words)

    def cost(desk, read):
        calls.clear()
        read(desk)
        return calls.total()

    monkeypatch.setattr(calling, "call", counting)
    for read in (ShardedDesk.scrape, lambda desk: Reader(desk.fq).get(), stats_of):
        assert cost(desks[1], read) <= 16 * cost(desks[0], read)
    for read in (lambda desk: desk.fq.usage("org1"), lambda desk: desk.fq.tasks("org1")):
        assert cost(desks[1], read) <= cost(desks[0], read)


def test_changes(desks_to_change):
    desks = desks_to_change
    dead = [task.id for task in desks[0].fq.tasks(state="dead")]
    waiting = [task.id for task in desks[0].fq.tasks(state="scheduled")]

    def change(desk):
        fq = desk.fq
        desk.fleet.app.control.revoke(waiting[2:6])
        answers = [fq.cancel(waiting[0]), fq.cancel(waiting[0]), fq.bump(waiting[1]), fq.bump("x")]
        answers += [fq.retry_dead(dead[0]), fq.drop_dead(dead[1]), fq.drop_dead(dead[1])]
        for command in (
            *("pause -Q bulk", "resume -t org6", "tenant reset org3", "tenant set org9 weight=2"),
            *("resource reset llm", "resource set host limit=2", "purge -y -t org8"),
            *("dead retry --all -y", "purge -y -Q bulk"),
        ):
            desk.now += 1
            answers.append(desk.run(*command.split()))
        desk.start(1000)
        return answers, stats_of(desk), Reader(fq).get("changes").text

    answers, stats, _ = agreed(desks, change)
    assert answers[:7] == [True, False, True, False, True, True, False]
    assert stats["queues"]["bulk"]["paused"] and not stats["queues"]["bulk"]["queued"]
