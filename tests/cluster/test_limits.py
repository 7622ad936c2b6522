"""Limiters, `fq.slot` and retry budgets, each at its home shard."""

import threading

import pytest

from fairqueue._broker import limits, resources
from fairqueue._broker.names import Copy
from fairqueue._broker.sharding import shard_of
from fairqueue._limits import slots
from tests.cluster.desks import ShardedDesk
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis


@pytest.fixture
def desk(fleet, cluster):
    fleet.store = cluster.url
    return ShardedDesk(fleet)


def test_each_key_of_a_limiter_and_each_retry_budget_is_exact(desk, cluster):
    desk.setup()
    limiter = desk.fq.limiter("calls", rate="3/min")
    for key in range(20):
        assert [bool(limiter.allow(key)) for _ in range(4)] == [True, True, True, False]
    stored = cluster.keys()
    assert len({key.partition("}")[0] for key in stored if ":l:calls:" in key}) > 8
    for _ in range(50):
        limits.count_success(desk.broker, "a task")
    assert sum(limits.spend_retry(desk.broker, "a task", 0.1) for _ in range(9)) == 5


def test_callers_on_several_shards_are_each_woken_by_their_grant(desk, monkeypatch):
    desk.setup({"resources": {"host": {"limit": 1}}})
    fq, keys, entered, ask = desk.fq, ["a", "b", "c", None], [], slots.Slot._ask
    assert len({shard_of(Copy("host", key).name, 16) for key in keys}) == len(keys)
    # So that no caller finds its slot by asking again.
    monkeypatch.setattr(slots.Slot, "_ask", lambda slot: ask(slot) and 1000)

    def enter(key):
        with fq.slot("host", key=key):
            entered.append(key)

    held = [fq.slot("host", key=key).__enter__() for key in keys]
    for key in keys:
        threading.Thread(target=enter, args=[key], daemon=True).start()
    wait_for(lambda: fq.stats().resources["host"].waiting_callers == len(keys))
    assert (fq.stats().resources["host"].in_use, entered) == (len(keys), [])
    for count, slot in enumerate(held, 1):
        slot.__exit__(None, None, None)
        wait_for(lambda count=count: entered == keys[:count])
    wait_for(lambda: not fq.stats().resources["host"].in_use)


def test_an_adaptive_limit_falls_at_its_keys_home(desk):
    desk.setup({"resources": {"db": {"limit": 20, "adaptive": "aimd"}}})
    desk.broker.clock = None

    def limit():
        return resources.read_copies(desk.broker, [Copy("db", "eu")])[0].limit

    def has_fallen():
        with pytest.raises(TimeoutError), desk.fq.slot("db", key="eu"):
            raise TimeoutError
        return limit() < first

    first = limit()
    wait_for(has_fallen)
