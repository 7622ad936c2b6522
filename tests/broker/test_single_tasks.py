"""Finding, cancelling and bumping one task."""

import random

import pytest

from fairqueue._broker import admin, finding
from fairqueue._broker.names import Copy
from tests.support.virtual import Pool, on, play, scaled


def position(world, task_id):
    return finding.find(world.broker, task_id).position


def order(world):
    return [task.id for task in world.drain()]


class TestFind:
    def test_each_state(self, world):
        world.configure(resources={"host": {"limit": 1}})
        world.send(id="dead")
        world.finish(*world.start(), outcome="undecodable")
        for task_id in ("running", "at the host"):
            world.send(id=task_id, **on(host="x"))
        world.start()
        world.send(id="later", eta=5, payload=b"x" * 5000)
        world.send(id="revoked")
        admin.revoke(world.broker, ["revoked"])

        def state(task_id):
            return (found := finding.find(world.broker, task_id)) and found.state

        assert list(map(state, ["dead", "running", "at the host", "later", "revoked", "none"])) == [
            *("dead", "running", "queued", "scheduled", None, None)
        ]
        assert finding.find(world.broker, "at the host").waits_at == Copy("host", "x")
        assert finding.read_stored(world.broker, "later").payload == b"x" * 5000

    def test_a_retry_is_found_while_its_first_try_still_runs(self, world):
        world.send(id="job")
        world.start()
        world.send(id="job", started=True, eta=9)

        assert finding.find(world.broker, "job").state == "scheduled"

    def test_position_is_the_order_of_starts(self, world):
        world.configure(resources={"host": {"limit": 9}})
        draw = random.Random(3)
        for number in range(40):
            needs = draw.choice([{}, on(host=draw.choice("xyz"))])
            world.send(id=str(number), priority=draw.choice([0, 3]), **needs)
            world.send("other")
            world.t += 0.01
        positions = {str(number): position(world, str(number)) for number in range(40)}

        started = [task.id for task in world.drain() if task.tenant == "a"]

        assert [positions[task_id] for task_id in started] == list(range(40))

    def test_the_middle_of_a_long_line(self, world):
        count = scaled(9000, 600)
        world.fill(count)

        assert position(world, f"t{count // 2}") == count // 2

    def test_a_member_is_not_behind_a_colleagues_import(self, world):
        world.fill(200, member="importer")
        for number in range(3):
            world.send(id=f"own{number}", member="quiet")

        assert [position(world, f"own{number}") for number in range(3)] == [1, 3, 5]
        assert position(world, "t100") == 103

    def test_many_members_are_sampled(self, world):
        for number in range(100):
            world.fill(4, member=f"m{number:03}")

        assert position(world, "t202") == pytest.approx(250, abs=5)

    def test_behind_an_ordered_key(self, world):
        for number in range(4):
            world.send(id=f"o{number}", flow={"order": "k"})

        assert [position(world, f"o{number}") for number in range(4)] == [0, 1, 2, 3]
        world.start()
        assert [position(world, f"o{number}") for number in range(1, 4)] == [0, 1, 2]


class TestCancel:
    @pytest.mark.parametrize(
        "fields", [{}, {"eta": 9}, {"member": "m"}, {"flow": {"order": "k"}}, on(host="x")]
    )
    def test_it_is_revoked_once(self, world, fields):
        world.configure(resources={"host": {"limit": 1}})
        world.send(id="doomed", **fields)
        world.send(id="spared", **fields)

        assert finding.cancel(world.broker, "doomed").task_id == "doomed"
        assert finding.cancel(world.broker, "doomed") is None
        world.t = 10
        assert order(world) == ["spared"]
        assert world.reports() == [("revoked", "doomed")]
        world.assert_clean()

    def test_one_that_fails_leaves_nothing_for_a_later_task(self, world):
        world.send(id="job")
        (running,) = world.start()

        assert finding.cancel(world.broker, "job") is None
        assert finding.cancel(world.broker, "unsent") is None
        world.send(id="job", started=True)
        world.send(id="unsent")
        world.finish(running, outcome="retried")
        assert order(world) == ["job", "unsent"]

    def test_every_waiting_copy_goes(self, world):
        for _ in range(30):
            world.send(id="same")

        assert finding.cancel(world.broker, "same")
        assert order(world) == []

    def test_a_waiting_copy_is_not_hidden_by_those_that_run(self, world):
        world.fill(100, id="same")
        world.start(90)

        assert finding.cancel(world.broker, "same")
        assert order(world) == []


class TestBump:
    @pytest.mark.parametrize("others", [{}, {"member": "m"}, {"member": "n"}, on(host="x")])
    @pytest.mark.parametrize(
        "own",
        [{"priority": 9}, {"eta": 7200}, {"member": "m"}, on(host="x"), {"flow": {"order": "k"}}],
    )
    def test_it_goes_first(self, world, own, others):
        world.configure(resources={"host": {"limit": 1}})
        world.fill(5, **others)
        world.send(id="urgent", **own)
        world.fill(2, **others)

        assert finding.bump(world.broker, "urgent")

        assert position(world, "urgent") == 0
        assert order(world) == ["urgent", *(f"t{number}" for number in range(7))]
        world.assert_clean()

    def test_it_goes_first_at_a_full_resource(self, world):
        world.configure(resources={"host": {"limit": 1}})
        world.fill(4, **on(host="x"))
        (holder,) = world.start()

        finding.bump(world.broker, "t3")

        assert world.start() == []
        world.finish(holder)
        assert order(world) == ["t3", "t1", "t2"]

    def test_it_passes_no_earlier_task_of_its_key(self, world):
        world.fill(2, flow={"order": "k"})
        world.send(id="plain")
        world.send(id="later", eta=99, flow={"order": "k"})
        finding.bump(world.broker, "later")
        finding.bump(world.broker, "t1")

        assert order(world) == ["t0", "t1", "later", "plain"]

    @pytest.mark.parametrize("count", [3, 200])
    def test_one_that_has_fallen_due_keeps_its_place_at_its_key(self, world, count):
        for number in range(count):
            world.send(eta=1 + number / 1000, flow={"order": "k"})
        world.t = 5

        finding.bump(world.broker, f"t{count - 2}")
        finding.bump(world.broker, "t0")

        assert order(world) == [f"t{number}" for number in range(count)]
        world.assert_clean()

    def test_bumping_again_and_again_takes_no_room_from_others(self, world):
        world.configure(queues={"q": {"max_queued": 700}})
        world.fill(520)
        for number in [*range(520), *[*range(256, 520)] * 4]:
            assert finding.bump(world.broker, f"t{number}")

        assert world.send("other") is None
        assert world.queue()["gaps"] == 0

    def test_a_suspect_goes_before_the_members(self, world):
        world.configure(acks_late=True, max_deliveries=2)
        world.send(id="suspect", member="m")
        world.finish(*world.start(), outcome="lost")
        world.fill(3, member="n")
        world.send(id="own")
        finding.bump(world.broker, "own")
        (own,) = world.start()
        world.t += 1
        world.finish(own)

        finding.bump(world.broker, "suspect")

        assert position(world, "suspect") == 0
        assert order(world) == ["suspect", "t0", "t1", "t2"]

    def test_the_last_bump_is_first_even_from_the_middle_of_a_long_line(self, world):
        world.fill(600)
        for task_id in ("t300", "t599", "t300"):
            finding.bump(world.broker, task_id)

        started = order(world)

        assert started[:3] == ["t300", "t599", "t0"]
        assert len(started) == 600
        world.assert_clean()

    def test_a_tenant_that_bumps_everything_gains_nothing(self, world):
        world.fill(60, "pushy", 0.1)
        world.fill(60, "patient", 0.1)
        for number in range(60):
            finding.bump(world.broker, f"t{number}")
        pool = Pool(world, 2)

        play(world, pool, 3)

        assert pool.seconds_by_tenant(0, 3)["pushy"] == pytest.approx(3, abs=0.2)

    def test_it_passes_no_limit(self, world):
        world.configure(defaults={"member_max_running": 1})
        world.fill(3, member="m")
        (running,) = world.start()
        finding.bump(world.broker, "t2")

        assert world.start() == []
        world.finish(running)
        assert order(world) == ["t2", "t1"]

    def test_only_a_waiting_task(self, world):
        world.send(id="running")
        world.start()

        assert not finding.bump(world.broker, "running")
        assert not finding.bump(world.broker, "none")

    def test_one_that_dies_is_on_the_dead_list_and_can_be_retried(self, world):
        world.send(id="job")
        finding.bump(world.broker, "job")
        world.finish(*world.start(), outcome="undecodable")

        assert admin.read_dead(world.broker, "job").stored.priority == 0
        assert admin.remove_dead(world.broker, "job", retry=True)
        assert order(world) == ["job"]
