"""Fan-outs in the broker: width, barrier, deadline, cancel, retries and `then`."""

import pytest

from fairqueue._broker import admin, runs
from fairqueue._broker.groups import RunOptions
from fairqueue._broker.rules import ms
from tests.support.virtual import EPOCH, Pool, play, scaled

pytestmark = pytest.mark.short


def fan_out(world, lengths, **options):
    items = [world.new_task("a", s, item=runs.item_of("run", n)) for n, s in enumerate(lengths)]
    return world.publish(items, run=RunOptions("run", **options))


def letters(world):
    state = runs.read_state(world.broker, "run")
    assert state["done"]
    return "".join(
        r[:1].decode() or "n" for r in runs.read_results(world.broker, "run", state["total"])
    )


def succeed(world, *tasks):
    for task in tasks:
        runs.settle(world.broker, task.stored.item, b"o42")
    world.finish(*tasks)


@pytest.mark.parametrize(("barrier", "starts"), [(False, [0, 0, 1, 2, 3]), (True, [0, 0, 3, 3, 4])])
def test_width_slides_and_a_barrier_waits_for_the_whole_wave(world, barrier, starts):
    fan_out(world, [3, 1, 1, 1, 1], width=2, barrier=barrier)
    pool = Pool(world, 16)
    play(world, pool, 6)
    assert [task.at for task in pool.starts] == starts
    assert [task.stored.item for task in pool.starts] == [f"run/{n}" for n in range(5)]
    world.assert_clean()


def test_each_item_keeps_its_first_status(world):
    fan_out(world, [0] * 4, width=4)
    ok, failed, timed_out, overdue = world.start(4)
    runs.settle(world.broker, overdue.stored.item, b"t")
    succeed(world, ok, overdue)
    world.finish(failed, outcome="failed")
    assert not runs.read_state(world.broker, "run").get("done")
    world.finish(timed_out, outcome="timed_out")
    assert letters(world) == "oftt"
    world.assert_clean()


@pytest.mark.parametrize("stop", ["deadline", "cancel"])
def test_no_item_starts_after_a_stop_and_running_ones_finish(world, stop):
    size = scaled(500, 250)
    fan_out(world, [0] * size, width=3, deadline_ms=ms(EPOCH + 2) * (stop == "deadline"))
    running = world.start(2)
    world.t = 3
    if stop == "cancel":
        runs.advance(world.broker, "run", "cancel")
    assert world.start(4) == []
    succeed(world, *running)
    assert letters(world) == "oo" + "n" * (size - 2)
    world.sweep()
    assert world.counts()["expired"] + world.counts()["revoked"] == size - 2
    world.assert_clean()


def test_a_deadline_ends_a_run_that_no_worker_has_a_slot_for(world):
    fan_out(world, [0] * 5, width=2, deadline_ms=ms(EPOCH + 2), callback="then")
    assert world.sweep().again_in_s == 2.001
    world.t = 2.001
    world.sweep()
    assert letters(world) == "nnnnn"
    assert ("then", "run") in world.reports()


def test_an_item_keeps_its_place_through_a_retry_and_a_lost_worker(world):
    world.configure(acks_late=True)
    fan_out(world, [0, 0], width=1)
    (first,) = world.start(2)
    world.send(item="run/0", eta=5, started=True)
    world.finish(first, outcome="retried")
    assert world.start(2) == []
    world.t = 5
    world.start(2)
    world.pass_time(31)
    for place in ("run/0", "run/1"):
        (task,) = world.start(2)
        assert task.stored.item == place
        succeed(world, task)
    assert letters(world) == "oo"
    world.assert_clean()


def test_revoked_items_do_not_run_whether_or_not_they_were_let_in(world):
    fan_out(world, [0] * 6, width=2)
    admin.revoke(world.broker, [f"t{number}" for number in range(6)])
    assert (world.drain(), letters(world)) == ([], "nnnnnn")


def test_then_is_reported_once_and_enqueued_once(world):
    fan_out(world, [0, 0], width=2, callback="signature")
    succeed(world, *world.start(2))
    runs.advance(world.broker, "run")
    assert world.reports() == [("then", "run")]
    assert runs.read_callback(world.broker, "run") == b"signature"
    for _ in range(2):
        assert world.publish([world.new_task(id="then")], started=True, then_of="run") is None
    runs.advance(world.broker, "run", "sent")
    assert [task.id for task in world.drain()] == ["then"]
    world.assert_clean()


def test_a_run_counts_toward_its_tenants_bound_and_is_refused_whole(world):
    world.configure(defaults={"max_queued": 5})
    assert fan_out(world, [0] * 6, width=1).reason == "cost"
    assert runs.read_state(world.broker, "run") is None
    assert fan_out(world, [0] * 5, width=1) is None
    assert world.send().reason == "tenant_full"
