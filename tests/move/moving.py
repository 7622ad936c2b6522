"""Two stores on one virtual clock, and a move between them that can be killed."""

import contextlib
import itertools
from collections import defaultdict

from fairqueue._broker import admin, leasing, records, resources, scripts, usage
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Client
from fairqueue._broker.move.rounds import STOPPED_S, Move
from fairqueue._broker.move.stores import Store
from tests.support.virtual import Started, World

# Calls that change nothing which a later run reads.
_IDLE = {"move_survey", "open", "sweep", "carry_mail", "store_rules"}
_numbers = itertools.count(10**6)


class Killed(BaseException):
    pass


def beside(world, url):
    """Another store, with the first one's clock and policy."""
    other = World(url)
    other.broker = Broker(other.broker.client, lambda: world.policy, world.broker.clock)
    other.broker.facts = world.broker.facts
    other.new_task = world.new_task
    return other


def open_move(source, target):
    return Move(Store(source.broker, "old"), Store(target.broker, "new"))


def catch_up(move):
    move.round()
    while not move.has_caught_up:
        move.round()


def begun(source, target):
    """A move that has taken all that can leave."""
    move = open_move(source, target)
    list(move.begin())
    catch_up(move)
    return move


def finish(move):
    for _ in range(5):
        catch_up(move)
        if not move.left and move.settle():
            move.end()
            return move
    raise AssertionError(f"the move leaves {move.left}")


def move_all(source, target):
    return finish(begun(source, target))


def wait_for_mark(world):
    world.t += STOPPED_S + 0.001


@contextlib.contextmanager
def on_each_write(monkeypatch, action):
    """`action` is given the call, to make as often as it likes, for each that may write."""
    command = Client.command

    def may_write(words):
        if words[0] in (b"FCALL", b"FCALL_RO", b"EVALSHA"):
            return scripts.ACCESS.get(words[-3]) != "reads" and not _IDLE.intersection(words)
        return words[0] in ("HSET", "HSETNX")

    def watched(client, *words, **options):
        def call():
            return command(client, *words, **options)

        return action(call) if may_write(words) else call()

    with monkeypatch.context() as patch:
        patch.setattr(Client, "command", watched)
        yield


def killed_after(monkeypatch, writes, work):
    """Whether `work` was cut short. A kill before a call is the same as one after the last."""
    counter = itertools.count(1)

    def action(call):
        reply = call()
        is_empty_take = isinstance(reply, list) and reply[1:] == [[], []]
        if not is_empty_take and next(counter) >= writes:
            raise Killed
        return reply

    with on_each_write(monkeypatch, action):
        try:
            work()
        except Killed:
            return True
    return False


def start_on(world, tenant, free=1, queue="q"):
    """From the tenant's shard."""
    number, shard = next(_numbers) * 100, world.broker.of_tenant(tenant)
    fetched = leasing.fetch(shard, "w", number, free, [queue])
    tasks = enumerate(fetched.tasks, number)
    return [Started(leasing.lease_id("w", n), stored, 0) for n, stored in tasks]


def end_on(world, task, outcome="succeeded", detail=""):
    ending = leasing.Ending(task.lease, outcome, 0, detail)
    leasing.fetch(world.broker.of_tenant(task.tenant), "w", 0, 0, [], [ending])


def run_all(world, tenant):
    """The ids of the tasks that the tenant's shard can start, one after another."""
    ran = []
    while started := start_on(world, tenant):
        end_on(world, started[0])
        ran.append(started[0].id)
    return ran


def lines_of(ran):
    """What ran, in order for each tenant and member."""
    lines = defaultdict(list)
    for task in ran:
        lines[task.tenant, task.stored.member].append(task.stored._replace(seq=0))
    return lines


def figures(world, tenants):
    """All that a move must keep, but for the tasks themselves."""
    broker = world.broker
    queue = records.read_queue(broker, "q")
    used = {name: usage.read(broker, name, None, None) for name in tenants}
    return {
        "held": [queue[name] for name in ("queued", "scheduled", "unreported")],
        "usage": {name: (one.days, one.quota) for name, one in used.items()},
        "overrides": admin.read_overrides(broker, tenants),
        "resources": resources.overrides(broker),
        "paused": bool(records.read_queue(broker, "shut")["is_paused"]),
        "dead": list(admin.list_dead(broker)),
    }
