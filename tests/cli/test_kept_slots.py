"""What the commands and the metrics say of slots that are kept free."""

import pytest

from tests.cli.desk import ODD_NAMES, is_inert, samples
from tests.cli.test_reading import row
from tests.support.waiting import wait_for

PRO = {"plans": {"pro": {}}, "tenants": {"acme": {"plan": "pro"}}}


def arrange(desk, slots, queues=("celery",), **keys):
    desk.setup(PRO | {"queues": {"celery": keys}}, backend=False)
    desk.keeping_worker(slots, queues)


def flood(desk, slots):
    desk.send("flood", 9)
    return len(desk.start(slots))


def status(desk):
    return " ".join(desk.run("status").split())


def test_a_flood_waits_while_slots_are_kept(desk):
    arrange(desk, 4, reserved_for_plans={"pro": 2}, alert_age="10s")
    assert flood(desk, 4) == 2
    desk.now += 3
    assert desk.why("flood") == (
        "kept_slots",
        "In queue 'celery', 'flood' has 7 tasks (the oldest for 3s) waiting for a slot that is not "
        "kept: 2 of 4 slots are busy, and the tenant has 2, at weight 1, "
        "with nobody else waiting. 2 slots are kept free: "
        "2 for plan 'pro'.",
    )
    assert "Slots kept in celery: 2 for plan 'pro'; 2 idle for that now" in status(desk)
    assert row(desk.run("status"), "flood")[-1] == "kept"
    desk.send("acme")
    assert len(desk.start(2)) == 1
    found = samples(desk.scrape())
    assert (found["kept_slots", "celery"], found["kept_idle_slots", "celery"]) == (2, 1)
    assert found["reservation_slots", "plan", "pro", "celery"] == 2
    assert found["reservation_wanted_slots", "plan", "pro", "celery"] == 1
    desk.now += 11
    assert "1 slot is kept free: 1 for plan 'pro'." in desk.run("check", code=2)


@pytest.mark.parametrize(
    ("keys", "tenant", "starts"),
    [
        ({"reserved_for_plans": {"pro": 1}}, "acme", True),
        ({"reserved_for_plans": {"pro": 1}}, "new", False),
        ({"reserved_for_tenants": {"a b": 1}}, "a b", True),
        ({"headroom": 1}, "new", True),
        ({"headroom": 1, "reserved_for_tenants": {"acme": 2}}, "new", False),
    ],
)
def test_why_blames_kept_slots_only_if_the_tenant_cannot_take_one(desk, keys, tenant, starts):
    arrange(desk, 3, **keys)
    free = 3 - flood(desk, 3)
    desk.send(tenant)
    assert desk.why(tenant)[0] == ("slot" if starts else "kept_slots")
    assert [task.tenant for task in desk.start(free)] == [tenant] * starts


def test_a_tenant_that_has_used_its_reservation_is_kept_back_too(desk):
    arrange(desk, 4, reserved_for_tenants={"acme": 1, "globex": 1})
    flood(desk, 4)
    desk.send("acme", 2)
    assert len(desk.start(2)) == 1
    waits_for, message = desk.why()
    assert waits_for == "kept_slots" and message.endswith("kept free: 1 for tenant 'globex'.")


def test_a_newcomer_is_told_that_reservations_go_before_headroom(desk):
    arrange(desk, 4, headroom=1, reserved_for_plans={"pro": 1})
    flood(desk, 4)
    desk.send("first"), desk.start(2), desk.send("second")
    assert not desk.start()
    assert desk.why("second")[1].endswith(
        "1 slot is kept free: 1 for plan 'pro'. Reservations go before headroom, so none is left "
        "for newcomers."
    )


def test_check_blames_a_tenants_own_max_running_and_not_kept_slots(desk):
    arrange(desk, 4, reserved_for_plans={"pro": 2}, alert_age="10s")
    desk.fq.set_tenant("flood", max_running=2)
    flood(desk, 4)
    desk.now += 11
    said = desk.run("check", code=1)
    assert "'flood' is at its own max_running, with 2 running." in said and "kept" not in said
    assert not desk.fleet.queue().tenants["flood"].kept_back
    desk.send("other")
    desk.now += 11
    said = desk.run("check", code=2)
    assert "at its own max_running" in said and "2 slots are kept free" in said


def test_check_does_not_blame_kept_slots_for_work_behind_its_own_key(desk):
    arrange(desk, 2, reserved_for_plans={"pro": 1}, alert_age="10s")
    job = desk.flow_task(ordered_by="key")
    job.delay("flood", "k"), job.delay("flood", "k")
    desk.start(2)
    desk.now += 11
    assert desk.fleet.queue().kept_idle_slots and "kept" not in desk.run("check", code=1)


def test_no_slot_is_kept_idle_while_others_are_free(desk):
    arrange(desk, 12, headroom=1)
    desk.send("flood", 3)
    desk.start()
    assert desk.why("flood")[0] == "slot" and desk.fleet.queue().kept_idle_slots == 0


def test_another_queue_of_the_worker_is_told_whose_slots_they_are(desk):
    arrange(desk, 3, ("celery", "other"), headroom=1)
    desk.send("flood", 5, queue="other")
    assert len(desk.start(3, "other")) == 2
    kept = "1 slot is kept free: 1 for newcomers (headroom) in queue 'celery'"
    assert desk.why("flood")[0] == "kept_slots" and kept in desk.why("flood")[1]
    assert f"On the workers of other, {kept}" in status(desk)


@pytest.mark.parametrize(("slots", "missing"), [(5, 0), (4, 1), (2, 3)])
def test_status_warns_when_the_reservations_do_not_fit(desk, slots, missing):
    arrange(desk, slots, headroom=1, reserved_for_plans={"pro": 3})
    warning = f"do not fit: it keeps 4 of {slots} live slots, and everyone else always gets one."
    assert (f"{warning} Add {missing} slot" in status(desk)) == bool(missing)
    assert len(desk.json("status").get("warnings", [])) == bool(missing)
    assert samples(desk.scrape())["missing_slots", "celery"] == missing


def test_queues_of_one_worker_have_to_fit_together(desk):
    desk.setup({"queues": {"celery": {"headroom": 2}, "other": {"headroom": 2}}})
    assert "do not fit" not in status(desk), "no worker is another alert's business"
    desk.keeping_worker(4, ("celery", "other"))
    assert "it keeps 2 (4 with its workers' other queues) of 4 live slots" in status(desk)


def test_very_many_reservations_give_bounded_output(desk):
    arrange(desk, 2, reserved_for_tenants={f"t{number}": 1 for number in range(250)})
    assert "1 for tenant 't4' and 245 more" in status(desk)
    assert sum(key[0] == "reservation_slots" for key in samples(desk.scrape())) == 200


def test_the_name_in_a_reservation_stays_text(desk):
    arrange(desk, 8, reserved_for_tenants=dict.fromkeys(ODD_NAMES[:5], 1))
    flood(desk, 8)
    message = desk.why("flood")[1]
    assert all(repr(name) in message for name in ODD_NAMES[:5])
    assert all(map(is_inert, (message, desk.run("status"), desk.scrape())))


@pytest.mark.real_redis
def test_a_real_workers_idle_slots_are_found(fleet):
    policy = {"queues": {"celery": {"reserved_for_tenants": {"acme": 2}}}}
    tasks = fleet.setup(policy)
    fleet.worker(slots=2)
    for _ in range(2):
        tasks.hold.delay("flood", "end")
    wait_for(lambda: fleet.queue().kept_idle_slots == 1)
    queue = fleet.queue()
    assert (queue.running, queue.missing_slots, queue.tenants["flood"].kept_back) == (1, 1, True)
    fleet.release("end")
