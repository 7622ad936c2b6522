"""A tenant's or a plan's own `alert_age`, in the stats, the commands and the metrics."""

import math

import pytest

from tests.cli.desk import samples
from tests.cli.test_reading import row
from tests.monitoring.test_lateness import assert_verdict

POLICY = {
    "queues": {"celery": {"alert_age": "10s"}},
    "plans": {"free": {"alert_age": "never"}, "pro": {"alert_age": "3s"}},
    "tenants": {"free": {"plan": "free"}, "pro": {"plan": "pro"}, "batch": {"alert_age": "1m"}},
}


def wait_in_a_moving_queue(desk, seconds):
    desk.now += seconds
    desk.start()


@pytest.mark.parametrize(("tenant", "age"), [("pro", 3), ("batch", 60)])
def test_one_tenant_past_its_own_age_is_a_page(desk, tenant, age):
    desk.setup(POLICY)
    desk.worker()
    desk.send(tenant, 5)
    wait_in_a_moving_queue(desk, age - 1)
    assert_verdict(desk, 0, None)
    assert "That is not late: its own alert_age is" in desk.why(tenant)[1]
    wait_in_a_moving_queue(desk, 1)
    assert_verdict(desk, 2, "own_alert_age")
    assert "That is late: its own alert_age is" in desk.why(tenant)[1]
    assert "(its own alert_age is" in desk.run("check", code=2)
    assert row(desk.run("status"), "celery")[-1] == "LATE"
    found = samples(desk.scrape())
    assert found["worst_alert_age_seconds", "celery"] == found["worst_age_seconds", "celery"] == age
    assert found["tenant_alert_age_seconds", "celery", tenant] == age
    assert (found["alert_age_seconds", "celery"], found["late_tenants", "celery"]) == (10, 1)


def test_never_is_not_late_even_in_a_queue_that_does_not_move(desk):
    desk.setup(POLICY)
    desk.worker()
    desk.send("free", 5)
    desk.now += 600
    assert_verdict(desk, 0, None)
    assert 'has waited 10m, but its alert_age is "never"' in desk.run("check")
    assert desk.why("free")[1].endswith('That is not late: its own alert_age is "never".')
    assert "Never late in celery: 1 waiting tenant" in desk.run("status")
    found = samples(desk.scrape())
    assert (found["oldest_age_seconds", "celery"], found["worst_age_seconds", "celery"]) == (600, 0)
    assert (found["late_tenants", "celery"], found["never_late_tenants", "celery"]) == (0, 1)
    assert found["tenant_alert_age_seconds", "celery", "free"] == math.inf


@pytest.mark.parametrize("delay", [0, 100])
@pytest.mark.parametrize(("tenant", "age"), [("free", 10), ("batch", 10), ("pro", 3)])
def test_no_own_age_puts_off_the_page_for_no_worker(desk, tenant, age, delay):
    desk.setup(POLICY)
    desk.send(tenant, countdown=delay or None)
    desk.now += delay + age - 1
    assert_verdict(desk, 0, None)
    desk.now += 1
    assert_verdict(desk, 2, "no_worker")
    assert "not late" not in desk.why(tenant)[1]


def test_the_ticket_names_the_late_tenant_and_not_the_oldest(desk):
    desk.setup(POLICY)
    desk.worker()
    desk.send("free", 5), desk.send("batch", 5)
    desk.now += 20
    desk.send("acme", 5)
    wait_in_a_moving_queue(desk, 11)
    assert_verdict(desk, 1, "one_tenant")
    (finding,) = desk.json("check", code=1)["queues"]
    assert (finding["tenant"], finding["oldest_age"], finding["alert_age"]) == ("acme", 11, 10)
    found = samples(desk.scrape(tenants=1))
    assert found["tenant_oldest_age_seconds", "celery", "acme"] == 11
    assert ("tenant_alert_age_seconds", "celery", "acme") not in found


def test_late_tenants_of_both_kinds_add_up(desk):
    desk.setup(POLICY)
    desk.worker()
    desk.send("acme", 3), desk.send("pro", 3), desk.send("free", 3)
    wait_in_a_moving_queue(desk, 11)
    assert_verdict(desk, 2, "many_tenants")
    queue = desk.fleet.queue()
    assert (queue.late_tenants, queue.worst_tenant) == (2, "pro")
    assert {name for name, tenant in queue.tenants.items() if tenant.late} == {"acme", "pro"}


def test_a_late_tenant_is_found_behind_many_older_ones_that_are_never_late(desk):
    desk.setup({"defaults": {"alert_age": "never"}}, backend=False)
    desk.worker()
    desk.fq.set_tenant("vip", alert_age="3s")
    for number in range(40):
        desk.send(f"t{number}")
    desk.now += 60
    desk.send("vip", 2)
    wait_in_a_moving_queue(desk, 4)
    assert_verdict(desk, 2, "own_alert_age")
    listed = {key[2] for key in samples(desk.scrape(tenants=3)) if key[0].startswith("tenant_")}
    assert "vip" in listed and len(listed) == 3
    assert row(desk.run("status", "--tenants", "1"), "vip")[1] == "4s"


def test_an_override_applies_to_work_that_already_waits(desk):
    desk.setup(POLICY)
    desk.worker()
    desk.send("acme", 5)
    wait_in_a_moving_queue(desk, 11)
    for value, code, cause in [
        ("never", 0, None),
        ("5s", 2, "own_alert_age"),
        ("", 1, "one_tenant"),
    ]:
        desk.run("tenant", "set", "acme", f"alert_age={value}")
        assert_verdict(desk, code, cause)


@pytest.mark.parametrize("pause", [("--tenant", "pro"), ("--queue", "celery")])
def test_held_work_is_not_late_by_its_own_age_either(desk, pause):
    desk.setup(POLICY)
    desk.worker()
    desk.send("pro")
    desk.run("pause", *pause)
    desk.now += 60
    assert_verdict(desk, 0, None)
    assert desk.fleet.queue().late_tenants == 0
