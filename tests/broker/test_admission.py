"""Bounds, whole groups and repeated publishes."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from fairqueue import CostTooHigh, QueueFull
from fairqueue._broker.publishing import MAX_MESSAGE_BYTES, Batch
from tests.support.virtual import scaled

pytestmark = pytest.mark.short


def accepted_of(world, tries, *task, **fields):
    return sum(world.send(*task, **fields) is None for _ in range(tries))


def test_the_tenants_bound_is_exact_under_racing_producers(world):
    world.configure(defaults={"max_queued": 100})
    with ThreadPoolExecutor(8) as producers:
        assert sum(producers.map(lambda _: accepted_of(world, 20), range(8))) == 100
    error = pickle.loads(pickle.dumps(world.send().to_error()))
    assert isinstance(error, QueueFull)
    assert (error.http_status, error.tenant, error.limit, error.remaining) == (429, "a", 100, 0)
    assert world.counts()["refused:tenant_full"] == 61


def test_scheduled_tasks_count_and_running_ones_do_not(world):
    world.configure(defaults={"max_queued": 2})
    world.send(eta=3600)
    world.send()
    assert world.send().reason == "tenant_full"
    world.start()
    assert world.send() is None


def test_started_work_passes_every_bound_and_is_charged(world):
    world.configure(defaults={"max_queued": 1, "rate": "1/s"}, queues={"q": {"max_queued": 1}})
    assert accepted_of(world, 3, started=True) == 3
    world.drain(seconds=0)
    assert world.send().wait_s == pytest.approx(3)


def test_the_default_tenant_has_only_the_queues_bound_unless_told(world):
    world.configure(defaults={"max_queued": 1})
    assert accepted_of(world, 3, "default") == 3
    world.configure(tenants={"default": {"max_queued": 4}})
    assert accepted_of(world, 3, "default") == 1


def test_the_last_tenth_is_kept_for_small_tenants(world):
    world.configure(queues={"q": {"max_queued": 200}})
    world.fill(179, "flood")
    assert accepted_of(world, 3, "flood") == 1
    assert world.send("flood").to_error().http_status == 503
    assert [accepted_of(world, 3, f"small{n}") for n in range(11)] == [2] * 10 + [0]
    assert world.queue()["queued"] == 200


def test_bytes_are_bounded_and_come_back(world):
    world.configure(queues={"q": {"max_queued_bytes": "100kB"}})
    assert accepted_of(world, 12, "flood", payload=b"x" * 9900) == 9
    assert world.send("flood", payload=b"x" * 9900).reason == "queue_bytes"
    assert world.send("small", payload=b"x" * 9900) is None
    world.drain()
    world.assert_clean()


def test_a_huge_message_can_never_pass(world):
    assert isinstance(world.send(payload=bytes(MAX_MESSAGE_BYTES + 1)).to_error(), CostTooHigh)
    assert world.counts() == {"refused:message_size": 1}


def test_a_refusal_by_a_bound_spends_no_token_and_no_quota(world):
    world.configure(defaults={"max_queued": 1, "rate": "2/h", "quota": "2/day"})
    assert accepted_of(world, 5) == 1
    world.start()
    assert world.send() is None


@pytest.mark.parametrize("size", [5, 250])
def test_a_group_is_admitted_whole_or_leaves_nothing(world, size):
    world.configure(tenants={"b": {"max_queued": size - 2}})
    group = [world.new_task("a")] + [world.new_task("b") for _ in range(size - 1)]
    assert world.publish(group, whole=True).tenant == "b"
    assert world.start() == []
    assert not world.redis.keys(world.key("g:*"))
    assert world.publish(group[:-1], whole=True) is None
    started = world.start(size)
    assert [t.id for t in started if t.tenant == "b"] == [t.task_id for t in group[1:-1]]
    world.finish(*started)
    world.assert_clean()


@pytest.mark.parametrize(
    ("policy", "sizes", "says"),
    [
        ({"defaults": {"max_queued": 200}}, [250], "250 tasks .* tenant 't0' is 200"),
        ({"defaults": {"max_queued": 0}}, [2], "2 tasks .* tenant 't0' is 0"),
        ({"queues": {"q": {"max_queued": 20}}}, [21], "21 tasks .* queue 'q' is 20"),
        ({"queues": {"q": {"max_queued": 20}}}, [19], "19 tasks .* last tenth"),
        ({"queues": {"q": {"max_queued": 20}}}, [1] * 21, "21 tasks .* queue 'q' is 20"),
        ({"queues": {"q": {"max_queued_bytes": 5000}}}, [3, 3], "max_queued_bytes .* is 5,000"),
        ({"queues": {"q": {"max_queued_bytes": 500}}}, [1], "max_queued_bytes .* is 500"),
    ],
)
def test_work_that_can_never_fit_a_bound_is_not_told_to_retry(world, policy, sizes, says):
    world.configure(**policy)
    tenants = [f"t{n}" for n, size in enumerate(sizes) for _ in range(size)]
    group = [world.new_task(tenant, payload=bytes(1000)) for tenant in tenants]
    error = world.publish(group, whole=True).to_error()
    assert isinstance(error, CostTooHigh) and re.search(says, str(error))
    assert (error.retry_after, error.retry_at, error.headers()) == (None, None, {})
    assert world.counts() == {f"refused:{error.reason}": 1}
    assert not world.redis.keys(world.key("g:*"))


@pytest.mark.parametrize(
    ("policy", "size"),
    [({"defaults": {"max_queued": 20}}, 20), ({"queues": {"q": {"max_queued": 20}}}, 18)],
)
def test_a_group_that_fits_an_empty_queue_is_told_to_retry(world, policy, size):
    world.configure(**policy)
    world.send()
    group = [world.new_task() for _ in range(size)]
    assert isinstance(world.publish(group, whole=True).to_error(), QueueFull)
    world.drain()
    assert world.publish(group, whole=True) is None


@pytest.mark.parametrize(
    "table", [{"defaults": {"max_queued": 0}}, {"queues": {"q": {"max_queued": 0}}}]
)
def test_one_task_against_a_bound_of_zero_finds_the_queue_full(world, table):
    world.configure(**table)
    assert isinstance(world.send().to_error(), QueueFull)
    group = [world.new_task("default", queue="open"), world.new_task()]
    assert isinstance(world.publish(group, whole=True).to_error(), QueueFull)


@pytest.mark.parametrize("passing", [{"rate": "1/h"}, {"max_queued": 1}])
@pytest.mark.parametrize("lasting", [{"max_queued": 2}, {"quota": "2/day"}])
def test_a_refusal_that_lasts_comes_before_one_that_passes(world, passing, lasting):
    world.configure(tenants={"a": passing, "b": lasting})
    world.send("a")
    error = world.publish(map(world.new_task, "abbb"), whole=True).to_error()
    assert (type(error), error.tenant) == (CostTooHigh, "b")


def test_a_group_that_is_too_large_is_refused_before_any_of_it_is_stored(world, monkeypatch):
    world.configure(defaults={"max_queued": 1})
    run, scripts = world.broker.run, set()

    def noting(name, *arguments, **options):
        scripts.add(name)
        return run(name, *arguments, **options)

    monkeypatch.setattr(world.broker, "run", noting)
    assert world.publish([world.new_task() for _ in range(1000)], whole=True).reason == "cost"
    assert "reserve" in scripts and not scripts & {"upload", "enqueue"}


@pytest.mark.parametrize("clock_step_s", [0, -3600])
def test_a_staged_group_counts_until_its_producer_is_given_up(world, monkeypatch, clock_step_s):
    world.configure(defaults={"max_queued": 250, "quota": "250/day"})
    lose_reply_of(world, monkeypatch, "upload")
    with pytest.raises(redis.ConnectionError):
        world.fill(250)
    world.configure(defaults={"max_queued": 250})
    assert (world.start(), world.send().reason) == ([], "tenant_full")
    world.configure(defaults={"max_queued": 250, "quota": "250/day"})
    world.sweep()
    world.t += clock_step_s
    world.pass_time(70)
    world.assert_clean()
    world.fill(250)


def test_a_group_that_redis_lost_part_of_is_not_accepted(world, monkeypatch):
    run = world.broker.run

    def evicting(name, *arguments, **options):
        if name == "commit_group":
            world.redis.delete(*world.redis.keys(world.key("g:*:tasks")))
        return run(name, *arguments, **options)

    monkeypatch.setattr(world.broker, "run", evicting)
    with pytest.raises(redis.ResponseError, match="None of it was accepted"):
        world.fill(150)
    world.pass_time(61)
    world.assert_clean()


def test_a_wide_group_that_its_last_tenant_refuses_costs_the_others_nothing(world):
    world.configure(defaults={"quota": "1/day"})
    names = [f"t{n}" for n in range(scaled(300, 90))]
    world.send(names[-1])
    assert world.publish(map(world.new_task, names), whole=True).tenant == names[-1]
    assert world.publish(map(world.new_task, names[:-1]), whole=True) is None
    assert len(world.drain()) == len(names)
    world.assert_clean()


def test_a_group_over_many_queues_is_charged_once(world):
    world.configure(defaults={"rate": "1/s", "burst": 10, "quota": "101/day"})
    assert world.publish([world.new_task(queue=f"q{n}") for n in range(100)], whole=True) is None
    world.t = 91
    assert accepted_of(world, 2) == 1


def test_many_tasks_added_at_once_are_staged_in_parts(world):
    batch, size = Batch(whole=True), scaled(9000, 300)
    batch.add([world.new_task() for _ in range(size)])
    assert batch.commit(world.broker) is None
    assert world.queue()["queued"] == size


def lose_reply_of(world, monkeypatch, script):
    run, lost = world.broker.run, []

    def lossy(name, *arguments, **options):
        reply = run(name, *arguments, **options)
        if name == script and not lost:
            lost.append(reply)
            raise redis.ConnectionError
        return reply

    monkeypatch.setattr(world.broker, "run", lossy)


@pytest.mark.parametrize(
    ("size", "script"), [(1, "enqueue"), (250, "reserve"), (250, "upload"), (250, "commit_group")]
)
def test_a_repeat_after_a_lost_reply_enqueues_and_charges_once(world, monkeypatch, size, script):
    world.configure(defaults={"quota": f"{size + 1}/day"})
    batch = Batch(whole=True)
    batch.add([world.new_task() for _ in range(size)])
    lose_reply_of(world, monkeypatch, script)
    with pytest.raises(redis.ConnectionError):
        batch.commit(world.broker)
    assert batch.commit(world.broker) is None
    assert world.queue()["queued"] == size
    assert accepted_of(world, 2) == 1


def test_workers_finish_a_group_whose_producer_died_after_the_commit(world, monkeypatch):
    lose_reply_of(world, monkeypatch, "commit_group")
    with pytest.raises(redis.ConnectionError):
        world.fill(450)
    world.assert_balanced()
    world.sweep()
    assert world.queue()["queued"] == 450


def test_a_retry_keeps_its_id_and_is_still_a_new_task(world):
    world.send(id="same")
    world.send(id="same", started=True)
    assert len(world.drain()) == 2
