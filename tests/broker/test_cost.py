"""No script's work grows with what is queued. It is counted in commands, not timed."""

from collections import Counter

import pytest

from fairqueue._broker import admin, limits
from fairqueue._broker.scripts import script, script_names

pytestmark = pytest.mark.real_redis


@pytest.fixture
def most_commands(world, monkeypatch):
    """By script: the most commands that one call of it has run."""
    most, run = Counter(), world.broker.run

    def commands():
        return world.redis.info("stats")["total_commands_processed"]

    def counted(name, *arguments, **options):
        before = commands()
        reply = run(name, *arguments, **options)
        most[name] = max(most[name], commands() - before - 2)
        return reply

    world.sweep()
    monkeypatch.setattr(world.broker, "run", counted)
    return most


def test_the_hot_path_runs_few_commands(world, most_commands):
    world.fill(10)
    (task,) = world.start()
    world.t = 1
    world.fetch(1, "q", [world.ending(task)])
    most_commands.clear()
    world.send()
    world.fetch(1, "q", [world.ending(task._replace(lease="w.1"))])
    assert most_commands["enqueue"] <= 12
    assert most_commands["fetch"] <= 32


def test_masses_of_work_are_handled_in_short_steps(world, most_commands):
    world.configure(acks_late=True)
    for fields in ({"by": 50}, {"eta": 10}, {"eta": 9999}):
        for first in range(0, 800, 100):
            world.publish(
                [world.new_task(f"t{first + n}", **fields) for n in range(100)], whole=True
            )
        world.fill(800, "big", **fields)
    world.t = 10
    world.renew(*world.start(500))
    world.pass_time(45)
    assert world.counts()["expired"] > 800
    assert admin.purge(world.broker, "q") > 2400
    world.assert_clean()
    assert set(most_commands) > {"reserve", "step_group", "fetch", "renew", "sweep", "purge"}
    assert max(most_commands.values()) < 1500, most_commands


def test_a_raised_limit_lets_a_crowd_of_callers_in_by_steps(world, most_commands):
    world.configure(resources={"llm": {"limit": 1}})
    for n in range(500):
        limits.enter(world.broker, "llm", f"p.{n}")
    world.configure(resources={"llm": {"limit": 1000}})
    while limits.enter(world.broker, "llm", "p.499")[0] != "in":
        pass
    assert most_commands["slot"] < 1000


@pytest.mark.short
def test_every_script_compiles(world):
    for name in script_names():
        source, sha = script(name, "drains")
        assert world.redis.script_load(source).encode() == sha
