"""`unique_by` and `debounce`: one task of a key waits, and one runs."""

import pytest
import redis

from fairqueue._broker import admin, leasing
from fairqueue._broker.publishing import Batch
from tests.support.virtual import on

pytestmark = pytest.mark.short
DEBOUNCE = {"debounce": 5000, "max_debounce": 12_000}


def call(world, name, *, tenant="a", key="k", flow=None, **fields):
    """The id of the task that will do it, or the refusal's reason."""
    fields.setdefault("payload", name.encode())
    flow = {"unique": key, "merges": True} | (flow or {})
    batch = Batch()
    batch.add([world.new_task(tenant, id=name, flow=flow, **fields)])
    verdict = batch.commit(world.broker)
    return verdict.reason if verdict else batch.merged_into or name


def runs(tasks):
    return [(task.id, task.stored.payload.decode()) for task in tasks]


def test_calls_merge_into_the_waiting_task_of_their_tenant_and_key(world):
    assert [call(world, name) for name in "abc"] == ["a"] * 3
    assert (call(world, "d", key="j"), call(world, "e", tenant="b")) == ("d", "e")
    assert call(world, "f", queue="r", cost=7, by=50) == "a"
    ran = {task.id: task.stored for task in world.drain("q r")}
    assert (sorted(ran), ran["a"].payload, ran["a"].queue) == (["a", "d", "e"], b"f", "q")
    assert (ran["a"].cost, ran["a"].deadline_ms - ran["a"].due_ms) == (7, 50_000)
    assert (world.counts()["merged"], world.counts()["accepted"]) == (3, 3)
    world.assert_clean("q r")


def test_one_waits_while_one_runs_in_any_queue(world):
    call(world, "a")
    running = world.start()
    assert [call(world, name, queue="r") for name in "bc"] == ["b", "b"]
    assert world.start(2, "q r") == []
    world.take_wake_up("r")
    world.finish(*running)
    assert world.take_wake_up("r")
    assert runs(world.drain("r")) == [("b", "c")]
    world.assert_clean("q r")


def test_a_merge_keeps_the_tasks_place_and_payloads_of_any_size(world):
    call(world, "first", flow={"order": "o"})
    world.send(id="second", flow={"order": "o"})
    world.send(id="plain")
    for size in (5000, 10, 3000):
        call(world, "later", flow={"order": "another"}, payload=b"x" * size)
    ran = world.drain()
    assert [task.id for task in ran] == ["first", "second", "plain"]
    assert ran[0].stored.payload == b"x" * 3000
    world.assert_clean()


def test_a_merge_keeps_the_place_of_a_countdown_that_has_fallen_due(world):
    call(world, "first", eta=5, flow={"order": "o"})
    world.send(id="second", eta=6, flow={"order": "o"})
    world.t = 7
    call(world, "later", flow={"order": "o"})
    assert [task.id for task in world.drain()] == ["first", "second"]
    world.assert_clean()


def test_a_merge_moves_the_task_to_its_new_resource_key(world):
    world.configure(resources={"host": {"limit": 1}})
    world.send(**on(host="busy"))
    running = world.start()
    call(world, "a", **on(host="busy"))
    assert world.start() == []
    call(world, "b", **on(host="free"))
    assert runs(world.drain()) == [("a", "b")]
    world.finish(*running)
    world.assert_clean()


def test_each_call_moves_the_start_up_to_the_longest_debounce(world):
    for world.t, name in ((0, "a"), (4, "b"), (8, "c"), (11, "d")):
        assert world.start() == []
        call(world, name, flow=DEBOUNCE)
    task = world.start_when_possible()
    assert (task.at, runs([task])) == (12, [("a", "d")])
    assert call(world, "e", flow=DEBOUNCE) == "e"
    world.finish(task)
    world.finish(task := world.start_when_possible())
    assert task.at == 17
    world.assert_clean()


def test_a_debounced_task_that_is_due_and_has_no_slot_is_put_off_again(world):
    call(world, "a", flow=DEBOUNCE)
    world.pass_time(6)
    call(world, "b", flow=DEBOUNCE)
    assert world.start_when_possible().at == 11
    world.t = 20
    assert +world.counts() == {"accepted": 1, "merged": 1}


def test_only_an_increase_is_charged_and_may_be_refused(world):
    world.configure(
        tenants={"a": {"quota": "10/day", "max_queued": 1}}, queues={"q": {"max_queued_bytes": 900}}
    )
    for name, cost in (("a", 6), ("b", 2), ("c", 6), ("d", 8)):
        assert call(world, name, cost=cost) == "a"
    assert call(world, "e", cost=11) == "cost"
    assert call(world, "f", cost=8, payload=bytes(1000)) == "queue_bytes"
    assert world.send(queue="r", cost=2) is None
    assert call(world, "g", cost=9) == "quota"
    assert call(world, "h", cost=8) == "a"
    assert runs(world.drain()) == [("a", "h")]


def test_settling_gives_a_deferred_task_back_only_what_it_paid(world):
    world.configure(tenants={"a": {"quota": "100/day", "on_limit": "defer"}})
    world.send(cost=90)
    world.drain()
    call(world, "a", cost=90)
    call(world, "b", cost=1)
    leasing.settle(world.broker, world.start()[0].lease, 1, {})
    world.send(cost=10)
    assert world.start() == []


def test_a_task_that_does_not_merge_waits_in_addition_and_runs_alone(world):
    world.send(id="linked", flow={"unique": "k"})
    assert [call(world, name) for name in "ab"] == ["a", "a"]
    world.send(id="own id", flow={"unique": "k"})
    order = []
    while started := world.start(3):
        order.append([task.id for task in started])
        world.finish(*started)
    assert order == [["linked"], ["a"], ["own id"]]


def test_a_retry_goes_before_the_waiting_task_and_is_not_merged_into(world):
    call(world, "a")
    (first,) = world.start()
    world.send(
        id="a", eta=9, started=True, payload=b"retry", flow={"unique": "k", "is_retry": True}
    )
    world.finish(first, outcome="retried")
    assert [call(world, name) for name in "bc"] == ["b", "b"]
    assert world.start() == []
    world.t = 9
    assert runs(world.drain()) == [("a", "retry"), ("b", "c")]


@pytest.mark.parametrize("end", ["revoked", "expired", "purged"])
@pytest.mark.parametrize("flow", [{}, DEBOUNCE], ids=["queued", "scheduled"])
def test_the_key_is_free_once_its_task_is_gone(world, end, flow):
    call(world, "a", by=6, flow=flow)
    if end == "revoked":
        admin.revoke(world.broker, ["a"])
    elif end == "purged":
        admin.purge(world.broker, "q")
    else:
        world.t = 7
    assert call(world, "b") == "b"
    assert runs(world.drain()) == [("b", "b")]
    world.assert_clean()


def test_a_merge_whose_reply_is_lost_is_made_once_and_names_its_task(world, monkeypatch):
    call(world, "a")
    batch, run = Batch(), world.broker.run
    batch.add([world.new_task(id="b", flow={"unique": "k", "merges": True})])

    def lose_the_reply(*words, **options):
        run(*words, **options)
        raise redis.TimeoutError

    with monkeypatch.context() as patch, pytest.raises(redis.TimeoutError):
        patch.setattr(world.broker, "run", lose_the_reply)
        batch.commit(world.broker)
    world.drain()
    assert (batch.commit(world.broker), batch.merged_into, world.drain()) == (None, "a", [])
