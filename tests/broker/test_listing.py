"""Listing single tasks, in pages."""

import base64
import itertools
import json
import random

import pytest

from fairqueue._broker import admin, finding, listing
from fairqueue._broker.listing import Wanted
from tests.support.servers import PROGRAM
from tests.support.virtual import on, scaled


def listed(world, limit=1000, **wanted):
    found, cursor = [], ""
    while cursor is not None:
        tasks, cursor = listing.page(world.broker, Wanted(**wanted), limit, cursor)
        assert len(tasks) == limit or cursor is None
        found += tasks
    return found


def ids(world, limit=1000, **wanted):
    return [task.id for task in listed(world, limit, **wanted)]


def kill(world, task_id, **fields):
    world.send(id=task_id, queue="doomed", **fields)
    world.finish(*world.start(queues="doomed"), outcome="undecodable")


def test_every_state_in_order(world):
    world.configure(resources={"host": {"limit": 1}})
    kill(world, "dead")
    world.send(id="running", flow={"order": "k"})
    world.start()
    world.send(id="later", eta=60, by=90, cost=2.5, member="ann")
    world.send(id="behind its key", flow={"order": "k"})
    world.send(id="low", priority=3)
    world.send(id="first")
    world.send(id="second", **on(host="x"))
    world.send(id="third")
    world.send(id="held", flow={"order": "j"}, eta=None)
    world.send(id="behind the held", flow={"order": "j"})
    world.t = 4

    tasks = listed(world)

    assert [(task.id, task.state) for task in tasks] == [
        ("running", "running"),
        ("first", "queued"),
        ("second", "queued"),
        ("third", "queued"),
        ("held", "queued"),
        ("low", "queued"),
        ("behind its key", "queued"),
        ("behind the held", "held"),
        ("later", "scheduled"),
        ("dead", "dead"),
    ]
    later = tasks[-2]
    assert (later.tenant, later.member, later.queue, later.cost) == ("a", "ann", "q", 2.5)
    assert (later.deadline - later.due_at).total_seconds() == 30
    assert [task.age for task in tasks[-3:]] == [4, 0, 4]
    for state in listing.STATES:
        assert listed(world, state=state) == [task for task in tasks if task.state == state]


def test_the_list_is_the_order_in_which_tasks_start(world):
    world.configure(resources={"host": {"limit": 9}})
    draw = random.Random(1)
    for _ in range(60):
        world.send(priority=draw.choice([0, 3]), **draw.choice([{}, on(host=draw.choice("xyz"))]))
        world.t += 0.01

    assert ids(world, 7) == [task.id for task in world.drain()]


@pytest.mark.parametrize("limit", [1, 7, 1000])
def test_pages_miss_and_repeat_nothing(world, limit):
    world.configure(resources={"host": {"limit": 1}}, defaults={"member_max_running": 1})
    draw, sent = random.Random(2), {}
    for number in range(scaled(400, 90)):
        needs = draw.choice(
            [{}, {}, on(host=draw.randrange(40)), {"flow": {"order": f"k{draw.randrange(40)}"}}]
        )
        task = world.new_task(
            draw.choice(["a", "a", "b b/", f"one{number}"]),
            queue=draw.choice("qr"),
            member=draw.choice([None, None, f"m/{draw.randrange(5)}"]),
            eta=draw.choice([None, None, None, 0.5, 60]),
            priority=draw.choice([0, 3]),
            **needs,
        )
        task.name = draw.choice(["export", "mail it"])
        assert world.publish([task]) is None
        sent[task.task_id] = task
    for worker in "xyz":
        world.start(4, "q r", worker=worker)
    world.t = 1

    assert sorted(ids(world, limit)) == sorted(sent)
    for wanted in ({"tenant": "b b/"}, {"queue": "r"}, {"name": "mail it", "tenant": "a"}):
        expected = (
            i for i, t in sent.items() if all(getattr(t, k) == v for k, v in wanted.items())
        )
        assert sorted(ids(world, limit, **wanted)) == sorted(expected)
    held = sum(world.queue(name)["held"] for name in "qr")
    assert len(ids(world, limit, state="held")) == held > 0


def test_a_page_goes_on_after_a_task_that_has_left(world):
    world.fill(10)
    world.fill(5, eta=60)
    all_ids = ids(world)
    queued = listing.page(world.broker, Wanted(), 4)
    scheduled = listing.page(world.broker, Wanted(state="scheduled"), 2)
    world.finish(*world.start(2))
    admin.revoke(world.broker, [all_ids[3], all_ids[11]])

    def rest(cursor, **wanted):
        return [one.id for one in listing.page(world.broker, Wanted(**wanted), 99, cursor).tasks]

    assert rest(queued.cursor, state="queued") == all_ids[4:10]
    assert rest(scheduled.cursor, state="scheduled") == all_ids[12:]


def test_a_long_line_is_paged_from_its_middle_while_it_drains(world):
    count = scaled(6000, 700)
    world.fill(count)
    all_ids = ids(world)
    admin.revoke(world.broker, [all_ids[count // 2 + 1]])
    cursor = listing.page(world.broker, Wanted(state="queued"), count // 2).cursor
    world.start(20)

    tasks = listing.page(world.broker, Wanted(state="queued"), 2, cursor).tasks

    assert [task.id for task in tasks] == [all_ids[count // 2], all_ids[count // 2 + 2]]


def listed_while(world, limit, change):
    """The queued tasks' ids. `change` is called with each page."""
    found, cursor = [], ""
    while cursor is not None:
        tasks, cursor = listing.page(world.broker, Wanted(state="queued"), limit, cursor)
        found += [task.id for task in tasks]
        change(tasks)
    return found


@pytest.mark.skipif(not PROGRAM, reason="a scan in fakeredis keeps no place in a changing hash")
class TestOthersComeAndGo:
    def test_no_tenant_is_missed_when_the_one_before_has_left(self, world):
        for number in range(40):
            world.send(f"tenant{number}")
        all_ids = ids(world)

        def cancel(tasks):
            admin.revoke(world.broker, [task.id for task in tasks])
            world.reports()

        assert sorted(listed_while(world, 1, cancel)) == sorted(all_ids)

    def test_no_tenant_starts_again_when_others_arrive(self, world):
        for number in range(4):
            world.fill(12, f"tenant{number}")
        all_ids, visitors = ids(world), iter(range(200))

        def visit(_):
            for number in itertools.islice(visitors, 8):
                world.send(f"visitor{number}", id=f"v{number}")

        found = [one for one in listed_while(world, 3, visit) if one in all_ids]
        assert sorted(found) == sorted(all_ids)


@pytest.mark.parametrize("members", [3, 20])
def test_members_that_take_turns_are_each_listed_once(world, members):
    for number in range(members):
        world.fill(12, member=f"m{number}")

    def run_one(_):
        (task,) = world.start()
        world.t += 1
        world.finish(task)

    found = listed_while(world, 5, run_one)

    assert len(found) == len(set(found))
    assert set(found) >= set(ids(world))


def test_no_key_is_missed_when_earlier_keys_have_left(world):
    world.configure(resources={"host": {"limit": 1}})
    for number in range(70):
        world.send(**on(host=number))
    all_ids = ids(world)

    def cancel(tasks):
        admin.revoke(world.broker, [task.id for task in tasks])

    assert listed_while(world, 20, cancel) == all_ids


def test_a_bump_between_pages_hides_no_one(world):
    world.fill(4)
    world.fill(4, member="m")

    found = listed_while(
        world, 2, lambda tasks: tasks[0].id == "t0" and finding.bump(world.broker, "t4")
    )

    assert sorted(found) == [f"t{number}" for number in range(8)]


def test_bumped_tasks_are_paged_while_they_start(world):
    for number in range(12):
        world.send()
        finding.bump(world.broker, f"t{number}")
        world.t += 1
    all_ids = ids(world)

    assert listed_while(world, 4, lambda tasks: world.start(len(tasks))) == all_ids


def test_a_call_reads_few_large_records_and_sends_no_payload(world):
    world.fill(100, payload=b"x" * 20_000, kept=8000)

    reply = world.broker.run("list_queued", "q", "", "", "", 100, "")

    assert 0 < len(reply[4::5]) < 50
    assert not any(b"xxx" in record for record in reply[4::5])


def test_paused_and_overdue_work(world):
    world.send("a", id="due", eta=1)
    world.send("b", id="paused")
    admin.pause_tenant(world.broker, "b", True)
    world.t = 2

    assert (ids(world, state="queued"), ids(world, state="held")) == (["due"], ["paused"])
    assert ids(world, state="scheduled") == []
    admin.pause_queue(world.broker, "q", True)
    assert ids(world, state="held") == ["paused", "due"]


def test_dead_tasks_are_newest_first(world):
    for number in range(5):
        kill(world, f"d{number}", tenant="ab"[number % 2])
        world.t += number % 2

    assert ids(world, 2, state="dead") == ["d4", "d3", "d2", "d1", "d0"]
    assert ids(world, 1, tenant="b") == ["d3", "d1"]


def test_many_workers(world):
    world.fill(120)
    running = [task.id for number in range(60) for task in world.start(2, worker=f"w{number:02}")]

    assert ids(world, 1000, state="running") == ids(world, 7) == running


def test_a_search_that_runs_out_of_time_can_go_on(world):
    world.fill(500)
    needle = world.new_task(id="needle")
    needle.name = "rare"
    world.publish([needle])
    found, cursor, calls = [], "", 0

    while cursor is not None:
        tasks, cursor = listing.page(world.broker, Wanted(name="rare"), 10, cursor, seconds=0)
        found, calls = found + tasks, calls + 1

    assert [task.id for task in found] == ["needle"]
    assert calls > 3


@pytest.mark.parametrize(
    "place", [[1, "q", "x"], [9, "", ""], [-1, "", ""], [2, "q", "nan 1 a b"], [1, 2, ""], {}, "é"]
)
def test_a_made_up_cursor_is_refused(world, place):
    text = base64.urlsafe_b64encode(json.dumps(place).encode()).decode()

    with pytest.raises(ValueError, match="start from the first page"):
        listing.page(world.broker, Wanted(), 10, place if place == "é" else text)
