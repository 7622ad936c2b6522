"""Single tasks, from Python and from the command line."""

import subprocess
import sys
import uuid

import pytest
from celery import group

from fairqueue import FoundTask, QueueFull, Reason, TaskInfo, signals
from fairqueue._broker import changes
from fairqueue._celery.worker.reporting import Reporter
from tests.cli.desk import ODD_NAMES, is_inert

TRIPPED = []


def trip():
    TRIPPED.append(True)


class Tripwire:
    def __reduce__(self):
        return trip, ()


def ids(results):
    return [one.id for one in results]


def log(desk):
    return [change.what for change in changes.read(desk.broker, 99)][::-1]


class TestCalls:
    def test_pages(self, desk):
        desk.setup()
        sent, fq = ids(desk.send("acme", 5)), desk.fq
        desk.send("globex")
        first = fq.tasks("acme", limit=2)

        assert isinstance(first[0], TaskInfo)
        assert (first[0].name, first[0].queue, first[0].state) == ("work", "celery", "queued")
        for after in (first[-1], first[-1].id, uuid.UUID(first[-1].id), fq.find(first[-1].id)):
            assert ids(first + fq.tasks("acme", after=after)) == sent
        fq.cancel(sent[1])
        assert ids(fq.tasks("acme", after=first[-1])) == sent[2:]
        with pytest.raises(ValueError, match="start from its first page"):
            fq.tasks("acme", after=sent[1])

    def test_find_explains_and_estimates(self, desk):
        desk.setup()
        sent = ids(desk.send("acme", 13))
        assert desk.fq.find(sent[0]).waits_for == "worker"
        desk.worker(slots=2)
        assert "There is no estimate" in desk.fq.find(sent[5]).message
        desk.start(2)
        desk.finish(took_s=4)
        desk.start(2)

        found = desk.fq.find(sent[-1])

        assert isinstance(found, FoundTask)
        assert (found.position, found.waits_for) == (8, "own_backlog")
        assert found.starts_in == pytest.approx(8 * 4 / 2, abs=2)
        assert found.message.startswith(
            "It is behind 8 tasks of its own tenant. It waits for slots"
        )
        assert desk.fq.find(sent[2]).state == "running"
        assert desk.fq.find(sent[0]) is None
        desk.fq.pause(tenant="acme")
        found = desk.fq.find(sent[-1])
        assert (found.state, found.waits_for, found.starts_in) == ("held", "tenant_pause", None)

    def test_there_is_no_estimate_while_the_newest_go_first(self, desk):
        desk.setup({"queues": {"celery": {"order": "adaptive_lifo", "target_wait": 1}}})
        sent = ids(desk.send("acme", 9))
        desk.worker()
        desk.start()
        desk.finish()
        assert desk.fq.find(sent[4]).starts_in > 0
        desk.now += 3

        assert [task.task_id for task in desk.start()] == sent[-1:]
        assert desk.fq.find(sent[4]).starts_in is None

    def test_each_kind_of_waiting(self, desk):
        desk.setup({"resources": {"host": {"limit": 1}}, "defaults": {"member_max_running": 1}})
        desk.worker(slots=9)
        job = desk.flow_task
        calls = {
            "resource": job(resource="host").s("acme").delay,
            "order": job(ordered_by="key").s("acme", "k 1").delay,
            "member": job(member_from="key").s("acme", "ann").delay,
            "debounce": job(unique_by="key", debounce=5).s("a", "k").delay,
            "schedule": lambda: desk.send("acme", countdown=90)[0],
        }
        waiting = {cause: (call(), call())[1] for cause, call in calls.items()}
        desk.start(9)

        found = {cause: desk.fq.find(result.id) for cause, result in waiting.items()}

        assert {cause: task.waits_for for cause, task in found.items()} == {c: c for c in calls}
        assert "resource 'host', which is full" in found["resource"].message
        assert "ordered_by key 'k 1'" in found["order"].message
        assert found["debounce"].starts_in == 5

    def test_a_cancelled_task_is_revoked_at_once_with_no_worker(self, desk):
        desk.setup()
        small, large = desk.send("acme")[0], desk.tasks.echo.delay("x" * 5000)

        assert desk.fq.cancel(small.id)
        assert desk.fq.cancel(large.id)

        assert (small.state, large.state) == ("REVOKED", "REVOKED")
        assert not desk.fq.cancel(small.id)

    def test_a_cancel_unpickles_nothing(self, desk):
        desk.setup(task_serializer="pickle", accept_content=["pickle", "json"])
        result = desk.tasks.echo.delay(Tripwire())

        assert desk.fq.cancel(result.id)

        assert (result.state, TRIPPED) == ("REVOKED", [])

    def test_pause_purge_why_and_the_dead_list(self, desk):
        desk.setup()
        fq, dead = desk.fq, ids(desk.send("acme", 2))
        desk.start(2)
        desk.finish("undecodable")
        fq.pause(queue="celery")

        assert (fq.retry_dead(dead[0]), fq.drop_dead(dead[1])) == (True, True)
        assert (fq.retry_dead(dead[0]), fq.drop_dead(dead[1])) == (False, False)
        (reason,) = fq.why("acme")
        assert isinstance(reason, Reason)
        assert reason.waits_for == "queue_pause"
        fq.resume(queue="celery")
        (other,) = desk.send("globex")
        assert fq.purge(tenant="globex") == 1
        assert other.state == "REVOKED"
        assert [task.task_id for task in desk.start(9)] == dead[:1]

    @pytest.mark.parametrize(
        ("call", "error", "words"),
        [
            (lambda fq: fq.tasks(state="waiting"), ValueError, "no state 'waiting'"),
            (lambda fq: fq.tasks(limit=0), ValueError, "limit"),
            (lambda fq: fq.tasks(""), ValueError, "names no tenant"),
            (lambda fq: fq.tasks(name=len), TypeError, "a task's name is text"),
            (lambda fq: fq.find(None), TypeError, "a task's id is text"),
            (lambda fq: fq.cancel(""), ValueError, "cannot be empty"),
            (lambda fq: fq.purge(), TypeError, "tenant=, queue= or both"),
            (lambda fq: fq.purge(tenant="", queue="celery"), ValueError, "names no tenant"),
            (lambda fq: fq.purge(queue=""), ValueError, "no queue ''"),
            (lambda fq: fq.pause(queue="celry"), ValueError, "did you mean 'celery'"),
            (lambda fq: fq.pause(tenant="a", queue="celery"), TypeError, "either"),
        ],
    )
    def test_mistakes(self, desk, call, error, words):
        desk.setup()
        desk.send("acme")

        with pytest.raises(error, match=words):
            call(desk.fq)
        assert len(desk.start()) == 1

    def test_eager_mode_needs_no_redis(self, desk):
        desk.fleet.url = "redis://127.0.0.1:1"
        desk.setup(backend=False, task_always_eager=True)
        fq = desk.fq

        fq.pause(tenant="acme")
        assert (fq.tasks(), fq.find("x"), fq.why("acme"), fq.purge(tenant="a")) == ([], None, [], 0)
        assert not any(call("x") for call in (fq.cancel, fq.bump, fq.retry_dead, fq.drop_dead))

    def test_importing_them_leaves_prometheus_to_the_app(self):
        source = "import sys, fairqueue; sys.exit('prometheus_client' in sys.modules)"

        subprocess.run([sys.executable, "-c", source], check=True)


class TestSignals:
    @pytest.fixture
    def heard(self):
        found = []

        def receiver(signal, sender, task_id, tenant, member, queue, exception=None, **_):
            found.append((signal.name, sender, task_id, tenant, member, queue, type(exception)))

        ours = [getattr(signals, name) for name in signals.__all__]
        for signal in ours:
            signal.connect(receiver)
        yield found
        for signal in ours:
            signal.disconnect(receiver)

    def test_a_refusal_is_sent_once(self, desk, heard):
        desk.setup({"tenants": {"acme": {"max_queued": 1}}})
        desk.send("acme")
        work = desk.tasks.work
        calls = [
            lambda: work.apply_async(("acme",), task_id="0", member="ann"),
            lambda: work.apply_async(("acme",), task_id="1", member="ann", block=0.05),
            group(work.s("other"), work.s("acme").set(task_id="2", member="ann")).delay,
        ]
        for call in calls:
            with pytest.raises(QueueFull):
                call()

        assert heard == [
            ("task_refused", "work", task_id, "acme", "ann", "celery", QueueFull)
            for task_id in "012"
        ]

    def test_expired_and_dead(self, desk, heard):
        desk.setup()
        (dead,), (late,), (cancelled,) = (desk.send("acme", deadline=s) for s in (99, 1, 99))
        desk.fq.cancel(cancelled.id)
        desk.now += 2
        desk.start(3)
        desk.finish("undecodable")

        Reporter(desk.fleet.app, desk.broker).drain("celery")

        assert [one[:6] for one in heard] == [
            ("task_expired", "work", late.id, "acme", None, "celery"),
            ("task_dead", "work", dead.id, "acme", None, "celery"),
        ]


class TestCommands:
    def test_list_and_show(self, desk):
        desk.setup()
        assert desk.run("tasks", "list") == "The store has no task.\n"
        sent = ids(desk.send("acme", 3, member="ann"))
        desk.now += 5

        assert desk.run("tasks", "list", "acme", "--limit", "1") == (
            f"{sent[0]}  queued for 5s\n"
            "    task 'work', tenant 'acme', member 'ann', queue 'celery'\n"
            "There are more: give the last id to --after, or use --limit 0.\n"
        )
        assert [t["id"] for t in desk.json("tasks", "list", "--after", sent[0])] == sent[1:]
        assert desk.run("tasks", "list", "--state", "dead") == "No task matches.\n"
        shown = desk.json("tasks", "show", sent[2])
        assert (shown["position"], shown["age"], shown["starts_in"]) == (2, 5, None)
        assert desk.json("why", sent[2]) == shown
        assert shown["message"] in desk.run("why", sent[2])
        assert "args" not in desk.run("tasks", "show", sent[2])
        assert "['acme']" in desk.run("tasks", "show", sent[2], "--arguments")
        assert "has no task 'x'" in desk.run("tasks", "show", "x", code=1)

    def test_arguments_are_never_unpickled(self, desk):
        desk.setup(task_serializer="pickle", accept_content=["pickle", "json"])
        (result,) = desk.send("acme")

        shown = desk.json("tasks", "show", result.id, "--arguments")

        assert "args" not in shown
        assert "could run code" in shown["error"]

    def test_only_the_command_unpickles_what_it_purges(self, desk):
        desk.setup(task_serializer="pickle", accept_content=["pickle", "json"])
        (result,) = desk.send("acme")

        assert desk.fq.purge(tenant="acme") == 1
        assert result.state == "PENDING"
        desk.run("purge", "-t", "acme")
        assert result.state == "REVOKED"

    def test_cancel_and_bump_say_what_they_did(self, desk):
        desk.setup()
        running, doomed, last, urgent = ids(desk.send("acme", 4))
        desk.start()

        assert desk.run("tasks", "bump", urgent) == f"Bumped task '{urgent}'.\n"
        said = desk.run("tasks", "cancel", running, doomed, "nope", code=1)

        assert f"Cancelled task '{doomed}'." in said
        assert f"Task '{running}' has started." in said
        assert "has no task 'nope'" in said
        assert [task.task_id for task in desk.start(9)] == [urgent, last]
        assert log(desk) == [f"Bumped task '{urgent}'", f"Cancelled task '{doomed}'"]

    def test_every_change_is_logged(self, desk):
        desk.setup({"resources": {"host": {"limit": 1}}})
        desk.send("acme")
        for command in (
            "tenant set acme weight=4",
            "tenant reset acme",
            "resource set host --key x limit=2",
            "resource reset host",
            "pause -t acme",
            "purge -t acme -y",
        ):
            desk.run(*command.split())

        assert log(desk) == [
            "Set weight=4 for tenant 'acme'",
            "Reset tenant 'acme'",
            "Set limit=2 for key 'x' of resource 'host'",
            "Reset resource 'host'",
            "Paused tenant 'acme'",
            "Purged 1 task of tenant 'acme'",
        ]

    @pytest.mark.parametrize("name", ODD_NAMES[:-1])
    def test_names_stay_text(self, desk, name):
        desk.setup(backend=False)
        desk.send(name, task_id=name + "!", member=name)

        for words in (("tasks", "list", name), ("tasks", "show", name + "!"), ("why", name + "!")):
            assert is_inert(desk.run(*words))
        assert desk.json("tasks", "list", name)[0]["id"] == name + "!"
        assert is_inert(desk.run("tasks", "cancel", name + "!"))
