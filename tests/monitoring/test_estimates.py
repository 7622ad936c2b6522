"""`starts_in` against what then happens, under steady loads on a virtual clock."""

import random
from types import SimpleNamespace

import pytest

from fairqueue._broker import leasing
from fairqueue._broker.figures import Figures
from fairqueue.monitoring import _single_task
from fairqueue.monitoring._watch import Watch
from tests.support.virtual import Pool, on, play, shared_server, world  # noqa: F401

SLOTS = 8
# For each tenant: its backlog, its mean seconds a task, and its tasks' other fields.
LOADS = {
    "weights and lengths": (
        {"tenants": {"b": {"weight": 4}}},
        {"a": (40, 1, {}), "b": (60, 2, {}), "c": (30, 0.3, {}), "d": (1, 1, {})},
    ),
    "max_running": ({"tenants": {"a": {"max_running": 1}}}, {"a": (20, 1, {}), "b": (60, 1, {})}),
    "a resource": (
        {"resources": {"host": {"limit": 2}}},
        {"a": (15, 1, on(host="x")), "b": (15, 1, on(host="x")), "c": (50, 1, {})},
    ),
    "a resource's rate": (
        {"resources": {"host": {"rate": "2/s"}}},
        {"a": (20, 0.2, on(host="x")), "b": (20, 0.2, on(host="x"))},
    ),
    "an ordered key": ({}, {"a": (15, 1, {"flow": {"order": "k"}}), "b": (60, 1, {})}),
    "members": (
        {},
        {"a": (60, 1, {"member": "m"}), "a ": (10, 1, {"member": "n"}), "b": (40, 1, {})},
    ),
    "a worker on four queues": ({}, {name: (15, 1, {"queue": name}) for name in "abcd"}),
}


@pytest.mark.parametrize("load", LOADS)
def test_nine_in_ten_are_within_a_factor_of_two(world, load):  # noqa: F811
    policy, tenants = LOADS[load]
    world.configure(**policy)
    watch, draw = Watch(SimpleNamespace(_broker=world.broker)), random.Random(load)
    senders, promised, figures = {}, {}, Figures()

    def send(name):
        _, mean_s, fields = tenants[name]
        task = world.new_task(name.strip(), mean_s * draw.uniform(0.5, 1.5), **fields)
        assert world.publish([task]) is None
        senders[task.task_id] = name
        return task.task_id

    def replace(task):
        figures.note_busy(task.stored, took_us := round((world.t - task.at) * 1e6))
        figures.note_end(task.stored, "succeeded", took_us)
        task_id = send(senders[task.id])
        # A worker takes from its queues in turn.
        queues.append(queues.pop(0))
        pool.queues = " ".join(queues)
        if 10 < world.t < 25 and draw.random() < 0.4:
            figures.send(world.broker)
            promised[task_id] = world.t, _single_task.find(watch, task_id).starts_in
        return ()

    for name, (backlog, *_) in tenants.items():
        for _ in range(backlog):
            send(name)
    queues = sorted({fields.get("queue", "q") for *_, fields in tenants.values()})
    info = leasing.WorkerInfo("w", "w@test", SLOTS, list(queues), "")
    sweeps = [(t, lambda: leasing.sweep(world.broker, info, 10**6)) for t in range(0, 25, 5)]
    pool = Pool(world, SLOTS, " ".join(queues), ends=replace)
    play(world, pool, 25, sweeps)
    while promised.keys() - {task.id for task in pool.starts}:
        play(world, pool, world.t + 1)

    waits = [(t.at - promised[t.id][0], promised[t.id][1]) for t in pool.starts if t.id in promised]
    # A factor says nothing of a wait that nobody would notice.
    close = [real / 2 <= said <= real * 2 or abs(real - said) < 0.3 for real, said in waits]
    assert len(waits) >= 15
    assert sum(close) >= 0.9 * len(close), waits
