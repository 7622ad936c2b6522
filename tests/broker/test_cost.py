"""No script's work grows with what is queued. It is counted in commands, not timed."""

from collections import Counter

import pytest

from fairqueue._broker import admin, leasing, limits
from fairqueue._broker.leasing import QueueList, WorkerInfo
from fairqueue._broker.names import Copy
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
    assert most_commands["enqueue"] <= 11
    assert most_commands["fetch"] <= 18


def commands_for_a_task(world, most_commands, queues):
    for _ in range(2):
        most_commands.clear()
        world.send()
        world.send()
        (task,) = world.fetch(1, queues)
        world.finish(*world.fetch(1, queues, [world.ending(task)]))
    return most_commands["enqueue"] + most_commands["fetch"]


def test_a_task_costs_the_same_among_a_thousand_queues(world, most_commands):
    few, many = (QueueList.of(["q", *map(str, range(count))], strict=False) for count in (5, 999))
    with_few = commands_for_a_task(world, most_commands, few)
    world.redis.flushall()
    assert commands_for_a_task(world, most_commands, many) == with_few < 45


def test_a_task_costs_the_same_among_many_tenants(world, most_commands):
    def cost_with(count):
        world.redis.flushall()
        world.publish([world.new_task(f"t{n}") for n in range(count)] * 3, whole=True)
        most_commands.clear()
        (task,) = world.start()
        world.t += 1
        world.fetch(1, "q", [world.ending(task)])
        return most_commands["fetch"]

    assert cost_with(3000) == cost_with(10)


def test_a_queue_is_swept_as_often_for_many_workers_as_for_one(world, most_commands):
    world.fill(5)
    swept = 0
    for number in range(200):
        world.t += 0.01
        info = WorkerInfo(str(number), "host", 1, ["q"], "")
        swept += len(leasing.sweep(world.broker, info, 15).oldest)
    assert swept == 4


def test_a_full_worker_sweeps_waiting_tenants_without_walking_them(world):
    queues, tenants = [f"q{number}" for number in range(30)], 100
    for queue in queues:
        world.publish([world.new_task(f"t{n}", queue=queue) for n in range(tenants)], whole=True)
    world.sweep(" ".join(queues))
    world.t += 1
    before = world.redis.info("stats")["total_commands_processed"]
    world.sweep(" ".join(queues), insist=False)
    # About 33 for a queue. It varies with the server's hash seed, which sizes a page of HSCAN.
    assert world.redis.info("stats")["total_commands_processed"] - before < 30 * 0.7 * tenants


def test_large_payloads_stay_put_until_their_tasks_start(world):
    for _ in range(5):
        world.send(eta=10, payload=b"head" + bytes(2**20), kept=4)
    world.t = 10
    with world.redis.monitor() as monitor:
        world.sweep()
        assert world.queue()["queued"] == admin.purge(world.broker, "q") == 5
        world.redis.echo("done")
        lines = iter(lambda: monitor.next_command()["command"], "ECHO done")
        assert {line.split()[0] for line in lines if ":payloads" in line} == {"HDEL"}


def test_queues_that_were_used_once_are_forgotten(world):
    queues = [f"q{number}" for number in range(200)]
    for queue in queues:
        world.send(queue=queue)
        world.drain(queue)
    admin.pause_queue(world.broker, "q0", True)
    for world.t in (100, 100 + 86400):
        world.sweep("other")
    assert admin.queue_names(world.broker) == ["q0"]
    assert {key.split(b":")[3] for key in world.redis.keys(world.key("q:*"))} == {b"q0"}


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
        limits.enter(world.broker, Copy("llm"), f"p.{n}")
    world.configure(resources={"llm": {"limit": 1000}})
    while limits.enter(world.broker, Copy("llm"), "p.499")[0] != "in":
        pass
    assert most_commands["slot"] < 1000


@pytest.mark.short
def test_every_script_compiles(world):
    for name in script_names():
        source, sha = script(name, "drains")
        assert world.redis.script_load(source).encode() == sha
