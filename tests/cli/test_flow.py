"""`why`, `status` and the stats, for work that waits for a key or a resource."""

import pytest

from fairqueue import Use
from tests.cli.desk import ODD_NAMES, is_inert, samples
from tests.cli.test_reading import row

BY_HOST = Use("host", key_from="key")


def arrange(desk, host=None, **options):
    desk.setup({"resources": {"host": host or {"limit": 2}}}, backend=False)
    desk.worker(slots=8)
    return desk.flow_task(**options)


def send(job, count, key="a", tenant="acme", amount=0):
    for _ in range(count):
        job.delay(tenant, key, amount)


def test_a_full_key(desk):
    job = arrange(desk, resource=BY_HOST)
    send(job, 5), send(job, 1, "b"), send(job, 1, None)
    assert len(desk.start(8)) == 4
    desk.now += 3
    assert desk.why() == (
        "resource",
        "In queue 'celery', 'acme' has 3 tasks (the oldest for 3s) waiting for key 'a' of resource "
        "'host', which is full (2 of 2 in use). To allow more: "
        "`fairqueue resource set host --key a limit=N`.",
    )
    stats = desk.fq.stats()
    tenant, host = stats.queues["celery"].tenants["acme"], stats.resources["host"]
    assert (tenant.resources, tenant.held, tenant.oldest_age) == (["host"], 0, 3)
    assert [(w.cause, w.resource, w.key, w.tasks, w.held) for w in tenant.waits] == [
        ("resource", "host", "a", 3, False)
    ]
    assert (host.in_use, host.most_in_use, host.limit, host.busy_keys) == (4, 2, 2, 2)
    output = desk.run("status")
    assert row(output, "host") == ["host", "4", "2/key", "-", "0", "-", "closed", "2"]
    assert "Waiting in celery for: resource 3" in output and row(output, "acme")[-1] == "resource"


def test_a_key_that_has_pushed_back_holds_only_its_own_work(desk):
    job = arrange(desk, resource=BY_HOST)
    send(job, 4)
    desk.start()
    desk.finish("pushback", detail="30000")
    desk.start(8)
    desk.now += 10
    assert "key 'a' of resource 'host', which has pushed back for another 20s" in desk.why()[1]
    assert "`fairqueue resource reset host --key a`." in desk.why()[1]
    desk.fq.set_resource("host", key="a", limit=2)
    assert "--key a`, which also removes its override." in desk.why()[1]
    assert row(desk.run("status"), "acme")[-1] == "held"
    assert "holds 4 tasks by a pushback or a breaker" in desk.run("check")
    desk.send("acme")
    desk.send("acme", countdown=1)
    desk.now += 2
    queue, host = desk.fleet.queue(), desk.fq.stats().resources["host"]
    tenant = queue.tenants["acme"]
    assert (queue.queued, queue.held, queue.oldest_age) == (6, 4, 2)
    assert (tenant.queued, tenant.held, tenant.oldest_age, tenant.held_by) == (6, 4, 2, None)
    assert (host.stopped_keys, host.pushed_back_for, host.held_tenants) == (1, 0, 0)
    waits_for, message = desk.why()
    assert waits_for == "slot" and "\n  2 for a free slot" in message
    assert "\n  4 held, for key 'a'" in message


def test_a_keys_open_breaker(desk):
    job = arrange(desk, {"limit": 2, "breaker": {"min_calls": 2}}, resource=BY_HOST)
    send(job, 5)
    desk.start(2)
    desk.finish("failed")
    desk.start()
    assert "key 'a' of resource 'host', whose breaker is open for another 10s" in desk.why()[1]
    assert desk.fq.stats().resources["host"].breaker == "closed"
    desk.now += 11
    desk.start(2)
    assert "whose breaker is half open" in desk.why()[1]
    assert desk.fq.stats().resources["host"].stopped_keys == 0


def test_a_tenant_that_is_held_for_its_own_failures(desk):
    job = arrange(desk, {"limit": 9, "breaker": {"min_calls": 2}}, resource="host")
    for tenant, outcome in (("good", "succeeded"), ("acme", "failed")):
        send(job, 2, tenant=tenant)
        desk.start(2)
        desk.finish(outcome)
    send(job, 3)
    assert "holds back this tenant alone, for its own failures, for another 10s" in desk.why()[1]
    assert samples(desk.scrape())["resource_held_tenants", "host"] == 1
    assert "It holds back 1 tenant alone: 'acme'" in desk.run("resource", "show", "host")
    desk.run("resource", "reset", "host")
    assert len(desk.start(3)) == 3


@pytest.mark.parametrize(
    ("host", "words"),
    [
        ({"tokens": "6000/min", "rate": "10/s"}, "out of tokens (it allows 6,000 a minute)"),
        ({"tokens": "6000000/min", "rate": "1/s"}, "allows 1 starts a second"),
    ],
)
def test_the_rate_that_is_short(desk, host, words):
    job = arrange(desk, host, resource=Use("host", tokens=500))
    send(job, 3)
    assert len(desk.start(3)) == 1
    assert words in desk.why()[1]


def test_own_keys_are_not_blamed_on_the_shared_copy(desk):
    job = arrange(desk, resource=BY_HOST)
    send(job, 2, None, "other")
    desk.start(2)
    send(job, 1)
    assert desk.why()[0] == "slot"


def test_order(desk):
    job = arrange(desk, ordered_by="key")
    send(job, 4)
    assert "3 held, for an earlier task with ordered_by key 'a', which has not" in desk.why()[1]
    desk.start()
    desk.now += 1
    assert desk.why()[0] == "order" and "key 'a', which is running." in desk.why()[1]
    desk.finish("pushback", detail="5000")
    _, message = desk.why()
    assert "3 held, for an earlier task with ordered_by key 'a', which waits to retry" in message
    assert "1 for another try, having been put off by a pushback" in message
    assert "max_pushback" in message
    queue = desk.fleet.queue()
    assert {cause: n for cause, n in queue.waiting.items() if n} == {"order": 3, "pushback": 1}
    assert (queue.held, queue.oldest_age, queue.tenants["acme"].oldest_age) == (3, 0, 0)
    assert "by an earlier task of their key" in desk.run("check")


def test_uniqueness_and_debounce(desk):
    job = arrange(desk, unique_by="key", debounce=5)
    send(job, 4)
    assert desk.why()[0] == "debounce"
    assert "Merged in celery, ever: 3 calls" in desk.run("status")
    desk.now += 6
    assert desk.fleet.queue().waiting["debounce"] == 0 and desk.why()[0] == "slot"
    desk.start()
    send(job, 1)
    desk.now += 6
    assert not desk.start()
    waits_for, message = desk.why()
    assert waits_for == "unique"
    assert f"another copy of task {job.name!r} with unique_by key 'a', which is running" in message
    found = samples(desk.scrape())
    assert found["waiting_tasks", "unique", "celery"] == 1
    assert (found["merged_calls_total", "celery"], found["accepted_tasks_total", "celery"]) == (
        3,
        2,
    )


def test_many_keys_are_summed_up_and_add_no_series(desk):
    job = arrange(desk, {"limit": 1}, resource=BY_HOST)
    send(job, 2, "first")
    desk.start()
    series = set(samples(desk.scrape()))
    for number in range(7):
        send(job, 2, f"k{number}")
    desk.start(8)
    assert set(samples(desk.scrape())) == series and "first" not in desk.scrape()
    assert desk.why()[1].count("\n") == 4
    assert desk.why()[1].endswith("5 for other resources or keys.")


def test_many_tenants_with_many_keys_are_all_read(desk):
    job = arrange(desk, ordered_by="key")
    for tenant in range(45):
        for key in "abc":
            send(job, 2, key, f"t{tenant}")
    assert [tenant.held for tenant in desk.fleet.queue().tenants.values()] == [3] * 45


@pytest.mark.parametrize("key", ODD_NAMES, ids=range(len(ODD_NAMES)))
def test_an_odd_key_stays_text(desk, key):
    job = arrange(desk, {"limit": 1}, resource=BY_HOST)
    ordered = desk.flow_task(ordered_by="key")
    send(job, 2, key), send(ordered, 2, key)
    desk.start(4)
    assert [wait["key"] for wait in desk.json("why", "acme")["queues"][0]["waits"]] == [key] * 2
    outputs = [
        desk.run("why", "acme"),
        desk.run("resource", "set", "host", "--key", key, "limit=1"),
    ]
    outputs += [desk.run("resource", "show", *words) for words in ([], ["host"])]
    assert all(is_inert(output) and "two\n" not in output for output in outputs)
    assert list(desk.json("resource", "show", "host")["keys"]) == [key]
