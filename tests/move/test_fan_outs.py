"""A fan-out finishes in the old store while all else leaves, and its results then follow."""

import pytest

from fairqueue._broker import mail, reports, runs
from fairqueue._broker.groups import RunOptions
from tests.move.moving import begun, catch_up, end_on, finish, run_all, start_on

pytestmark = pytest.mark.real_redis


def fan_out(world, tenants, *, callback=None, **fields):
    items = [
        world.new_task(tenant, id=f"item{at}", item=f"run/{at}", **fields)
        for at, tenant in enumerate(tenants)
    ]
    assert world.publish(items, run=RunOptions("run", 2, callback=callback)) is None


@pytest.mark.parametrize("is_from_cluster", [False, True])
def test_it_finishes_where_it_began_and_its_results_follow(world, sharded, is_from_cluster):
    source, target = (sharded, world) if is_from_cluster else (world, sharded)
    tenants = list("abcabc")
    fan_out(source, tenants, callback="then")
    source.send("a", id="plain", priority=3)
    move, ran = begun(source, target), []
    assert run_all(target, "a") == ["plain"]
    for _ in tenants:
        catch_up(move)
        for tenant in "abc":
            for item in start_on(source, tenant):
                assert move.left
                runs.settle(
                    source.broker.of_tenant(tenant), item.stored.item, b"o" + item.id.encode()
                )
                end_on(source, item)
                ran.append(item.id)
    assert sorted(ran) == [f"item{at}" for at in range(6)]

    catch_up(move)
    assert (move.left.unreported, move.waits_for_fan_out, move.settle()) == (1, True, False)
    assert runs.read_state(target.broker, "run") is None
    lead = source.broker.of_tenant("a")
    assert [report.kind for report in reports.take(lead, "q", "lease")] == ["then"]
    then = source.new_task("a", id="then")
    source.publish([then], started=True, then_of=runs.then_of(lead, "run"))
    runs.advance(source.broker, "run", "sent")
    reports.take(lead, "q", "next", "lease")
    mail.carry_all(source.broker)
    finish(move)
    assert run_all(target, "a") == ["then"]
    state = runs.read_state(target.broker, "run")
    assert (state["done"], state["o"], state["total"]) == (True, 6, 6)
    assert list(runs.read_results(target.broker, "run", 6)) == [b"oitem%d" % n for n in range(6)]
    runs.advance(target.broker, "run", "cancel")
    assert runs.read_state(target.broker, "run")["o"] == 6


def test_an_item_waits_for_its_key_in_the_new_store(world, other):
    world.send(id="before", flow={"order": "k"})
    fan_out(world, ["a"], flow={"order": "k"})
    move = begun(world, other)
    assert world.start() == []
    assert run_all(other, "a") == ["before"]
    catch_up(move)
    assert run_all(world, "a") == ["item0"]
    finish(move)
