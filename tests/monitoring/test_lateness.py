"""The three kinds of late, as `check` and the metrics both tell them."""

import pytest

from fairqueue import Use
from tests.cli.desk import samples

POLICY = {"queues": {"celery": {"alert_age": "10s"}}}


def assert_verdict(desk, code, cause):
    (finding,) = desk.json("check", code=code)["queues"]
    raised = [key[1] for key, on in samples(desk.scrape()).items() if key[0] == "late" and on]
    assert finding["cause"] == cause and raised == ([cause] if cause else [])


def test_one_tenant_behind_its_own_flood_is_a_ticket(desk):
    desk.setup(POLICY)
    desk.worker()
    desk.send("flood", 5)
    desk.now += 9.9
    desk.start()
    desk.send("quiet")
    assert_verdict(desk, 0, None)
    desk.now += 2.1
    assert_verdict(desk, 1, "one_tenant")
    said = "TICKET: Queue 'celery' is late: a task of tenant 'flood' has waited 12s"
    assert desk.run("check", code=1).startswith(said)


def test_several_late_tenants_are_a_page(desk):
    desk.setup(POLICY)
    desk.worker()
    desk.send("a", 2), desk.send("b", 2)
    desk.now += 11
    desk.start()
    assert_verdict(desk, 2, "many_tenants")
    assert samples(desk.scrape())["late_tenants", "celery"] == 2


@pytest.mark.parametrize(
    ("limits", "code", "cause"), [({}, 2, "stalled"), ({"max_running": 2}, 1, "one_tenant")]
)
def test_a_queue_that_is_not_moving_is_a_page_unless_by_a_tenants_own_cap(
    desk, limits, code, cause
):
    desk.setup(POLICY | {"defaults": limits})
    desk.worker()
    desk.send("a", 3)
    desk.start(2)
    desk.now += 11
    assert_verdict(desk, code, cause)


def test_with_no_worker_the_age_keeps_rising_and_pages(desk):
    desk.setup(POLICY)
    desk.send("a")
    for age in (20, 40):
        desk.now += 20
        assert samples(desk.scrape())["oldest_age_seconds", "celery"] == age
        assert_verdict(desk, 2, "no_worker")


def test_a_countdown_adds_nothing_to_the_age_until_it_is_due(desk):
    desk.setup(POLICY)
    desk.send("a", countdown=3600)
    desk.now += 3590
    found = samples(desk.scrape())
    assert (found["oldest_age_seconds", "celery"], found["scheduled_tasks", "celery"]) == (0, 1)
    assert_verdict(desk, 0, None)
    desk.now += 40
    found = samples(desk.scrape())
    assert found["oldest_age_seconds", "celery"] == pytest.approx(30, abs=5)
    assert found["queued_tasks", "celery"] == found["late_tenants", "celery"] == 1


@pytest.mark.parametrize(
    ("limits", "pause"),
    [
        ({"rate": "1/h"}, ()),
        ({"quota": "1/month"}, ()),
        ({}, ("--tenant", "a")),
        ({}, ("--queue", "celery")),
    ],
)
def test_held_work_pages_no_one(desk, limits, pause):
    desk.now -= desk.now % 3600
    desk.setup(POLICY | {"defaults": {"on_limit": "defer", **limits}})
    desk.send("a", 3)
    desk.start(1 if pause else 3)
    if pause:
        desk.run("pause", *pause)
    desk.now += 600
    found = samples(desk.scrape())
    assert (found["held_tasks", "celery"], found["oldest_age_seconds", "celery"]) == (2, 0)
    assert_verdict(desk, 0, None)
    assert "NO WORKER" not in desk.run("status")


def test_check_puts_the_worst_first_and_can_look_at_one_queue(desk):
    desk.setup({"queues": {"zed": {"alert_age": 1}}})
    desk.send("a", queue="zed")
    desk.now += 2
    assert desk.run("check", code=2).startswith("PAGE: Queue 'zed'")
    assert "zed" not in desk.run("check", "--queue", "celery")


@pytest.mark.parametrize(
    ("options", "has_plain_work", "code", "cause"),
    [
        ({"ordered_by": "key"}, False, 1, "one_tenant"),
        ({"unique_by": "key"}, False, 1, "one_tenant"),
        ({"resource": Use("host", key_from="key")}, False, 1, "one_tenant"),
        ({"resource": "host"}, False, 2, "stalled"),
        ({"ordered_by": "key"}, True, 2, "stalled"),
    ],
)
def test_a_tenant_behind_only_its_own_keys_is_a_ticket(desk, options, has_plain_work, code, cause):
    desk.setup(POLICY | {"resources": {"host": {"limit": 1}}})
    desk.worker()
    job = desk.flow_task(**options)
    job.delay("a", "k")
    desk.start()
    job.delay("a", "k")
    desk.send("a", int(has_plain_work))
    desk.now += 11
    desk.send("a")
    assert_verdict(desk, code, cause)


def test_work_behind_a_keys_pushback_ages_from_its_end_with_no_worker(desk):
    desk.setup(POLICY | {"resources": {"host": {"limit": 1}}})
    job = desk.flow_task(resource=Use("host", key_from="key"))
    for _ in range(3):
        job.delay("a", "k")
    desk.start()
    desk.finish("pushback", detail="60000")
    desk.now += 59
    assert_verdict(desk, 0, None)
    desk.now += 21
    queue = desk.fleet.queue()
    assert (queue.held, queue.oldest_age, queue.tenants["a"].held) == (0, 20, 0)
    assert_verdict(desk, 2, "no_worker")
