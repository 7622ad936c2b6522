"""A queue's history, and the log of changes."""

from fairqueue._broker import changes, history
from tests.support.virtual import EPOCH


def test_sweeps_keep_a_history(world):
    world.configure(defaults={"max_queued": 3})
    world.fill(2)
    world.send(by=1)
    world.send()
    world.sweep()
    world.t = 4
    world.sweep()
    world.finish(*world.start())
    world.finish(*world.start(), outcome="failed")
    world.send("b")
    world.t = 6
    world.sweep()

    assert history.read(world.broker, "q", 60) == [
        (EPOCH, 3, 0, 0, 3, 0, 1, 0),
        (EPOCH + 6, 1, 0, 2, 4, 2, 1, 1),
    ]
    assert len(history.read(world.broker, "q", 5)) == 1


def test_it_is_bounded_and_a_day_keeps_the_peaks(world):
    world.send(eta=10**6)
    for step in range(800):
        if step == 30:
            world.fill(9, "burst")
        if step == 31:
            world.drain(seconds=0)
        history.sample(world.broker, "q")
        world.t += 5

    assert world.redis.llen(world.key("q:q:history")) == 720
    assert [one.queued for one in history.read(world.broker, "q", 86400)][:4] == [0, 0, 9, 0]


def test_a_clock_that_is_set_back(world):
    world.send()
    world.t = 3600
    history.sample(world.broker, "q")
    world.t = 10
    history.sample(world.broker, "q")

    assert [one.at for one in history.read(world.broker, "q", 60)] == [EPOCH + 10]


def test_a_queue_that_does_not_exist_gets_none(world):
    history.sample(world.broker, "typo")

    assert world.redis.keys("*typo*") == []


def test_the_log_of_changes_is_bounded(world):
    for number in range(changes.KEPT + 1):
        changes.note(world.broker, "a b\n" * 100, f"change {number}")

    found = changes.read(world.broker, 10**6)

    assert len(found) == changes.KEPT
    assert found[0] == (EPOCH, "a b\n" * 50, f"change {changes.KEPT}")
