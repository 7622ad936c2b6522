"""What the commands and the metrics say of a tenant's members."""

import pytest

from fairqueue import Refused
from tests.cli.desk import ODD_NAMES, is_inert, samples
from tests.cli.test_reading import row


def arrange(desk, **keys):
    desk.setup({"defaults": keys})
    desk.worker(slots=8)


def test_work_of_a_member_at_its_cap_is_held(desk):
    arrange(desk, member_max_running=1)
    desk.send("acme", 4, member="ann")
    assert len(desk.start(8)) == 1
    desk.now += 600
    assert desk.why() == (
        "member",
        "In queue 'celery', 'acme' has 3 tasks waiting for tasks of member 'ann' to end: it is at "
        "the tenant's member_max_running of 1. To allow more: "
        "`fairqueue tenant set acme member_max_running=N`.",
    )
    output = desk.run("status")
    assert "Waiting in celery for: member 3" in output and row(output, "acme")[-1] == "held"
    assert desk.run("check").startswith("OK: Queue 'celery' holds 3 tasks by member_max_running")
    text = desk.scrape()
    assert samples(text)["waiting_tasks", "member", "celery"] == 3 and '"ann"' not in text


def test_the_members_that_are_not_named_are_summed_up_last(desk):
    arrange(desk, member_max_running=1)
    for member in "abcde":
        desk.send("acme", 3, member=member)
        desk.now += 1
    desk.start(8)
    _, *named, rest = desk.why()[1].splitlines()
    assert [line.split("'")[1] for line in named] == ["a", "b", "c"]
    assert rest.startswith("  4 held, for tasks of other members to end")


def test_members_behind_their_colleagues(desk):
    arrange(desk)
    desk.send("acme", 3, member="ann")
    assert "members" not in desk.why()[1] and "Members" not in desk.run("status")
    desk.start()
    desk.now += 2
    desk.send("acme", member="bob")
    desk.now += 1
    assert desk.why()[1].endswith(
        "Waiting longest for a turn: 'ann' (2 queued for 3s, 1 running), "
        "'bob' (1 queued for 1s, 0 running)."
    )
    assert "Members that split their tenant's share: acme 2" in desk.run("status")
    (reason,) = desk.json("why", "acme")["queues"]
    assert [(it["name"], it["queued"]) for it in reason["members"]] == [("ann", 2), ("bob", 1)]


def test_a_full_member_has_its_series(desk):
    arrange(desk, member_max_queued=1)
    desk.send("acme", member="ann")
    assert samples(desk.scrape())["refusals_total", "celery", "member_full"] == 0
    with pytest.raises(Refused):
        desk.send("acme", member="ann")
    assert samples(desk.scrape())["refusals_total", "celery", "member_full"] == 1
    assert "member_full" in desk.run("status")


def test_tenant_sets_and_shows_the_keys(desk):
    desk.setup({"defaults": {"member_max_queued": 9}})
    desk.run("tenant", "set", "acme", "member_max_running=2", "--alert-age", "never")
    output = desk.run("tenant", "show", "acme")
    assert row(output, "member_max_queued")[1:] == ["9", "policy"]
    assert row(output, "member_max_running")[1:] == ["2", "override"]
    assert row(output, "alert_age")[1:] == ["never", "override"]
    assert "alert_age" in desk.run("tenant", "set", "acme", "alert_age=soon", code=1)
    assert row(desk.run("tenant", "set", "acme", "alert_age=3"), "alert_age")[1] == "3s"
    assert "alert_age=3s" in desk.run("tenant", "show")
    assert desk.json("tenant", "show", "acme")["settings"]["alert_age"] == 3


@pytest.mark.parametrize("member", ["ann", None])
def test_a_dead_task_shows_its_member_if_it_has_one(desk, member):
    arrange(desk)
    (result,) = desk.send("acme", member=member)
    desk.start()
    desk.finish("undecodable")
    assert desk.json("dead", "list")[0]["member"] == member
    assert desk.json("dead", "show", result.id)["member"] == member
    for output in (desk.run("dead", "list"), desk.run("dead", "show", result.id)):
        assert ("member" in output) == ("ann" in output) == bool(member)


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_members_name_stays_text(desk, name):
    arrange(desk, member_max_running=1)
    result, _ = desk.send("acme", 2, member=name)
    desk.send("acme", member="bob")
    outputs = [desk.why()[1]]
    desk.start(8)
    outputs.append(desk.why()[1])
    desk.finish("undecodable")
    outputs.append(desk.run("dead", "list"))
    assert all(is_inert(output) and repr(name) in output for output in outputs)
    assert is_inert(desk.run("dead", "show", result.id))
