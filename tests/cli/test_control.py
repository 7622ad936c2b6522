import base64
import os
import pickle

import pytest
from kombu import serialization

from fairqueue._broker.local import free_port
from fairqueue._broker.publishing import Batch
from fairqueue._broker.tasks import NewTask
from fairqueue._transport import envelope
from tests.support.fleet import assert_balanced


def test_tenant_set_show_and_reset(desk):
    desk.setup({"plans": {"pro": {"weight": 4}}})
    desk.run("tenant", "set", "acme", "plan=pro", "max-running=2", "--rate", "100 / sec")
    shown = desk.json("tenant", "show", "acme")
    assert shown["override"] == {"plan": "pro", "max_running": 2, "rate": "100/s"}
    assert shown["settings"]["weight"] == 4
    assert desk.json("tenant", "show") == [shown]
    desk.run("tenant", "set", "acme", "rate=", "max_running=unlimited")
    assert "plan=pro max_running=unlimited" in desk.run("tenant", "show")
    desk.run("tenant", "reset", "acme")
    assert desk.json("tenant", "show") == []


@pytest.mark.parametrize(
    ("words", "code", "advice"),
    [
        (("tenant", "set", "acme", "wieght=2"), 1, "did you mean 'weight'"),
        (("tenant", "set", "acme", "tenant=2"), 1, "tenant"),
        (("tenant", "set", "acme", "weight=0"), 1, "too small"),
        (("tenant", "set", "acme", "plan=gold"), 1, "no [plans.gold]"),
        (("tenant", "set", "acme", "weight"), 2, "KEY=VALUE"),
        (("tenant", "set", "acme"), 2, "weight=4"),
        (("pause", "acme"), 2, "--tenant TENANT or --queue QUEUE"),
        (("pause", "-Q", "celry"), 1, "did you mean 'celery'"),
        (("pause", "-Q", "stock"), 2, "enabled = false"),
        (("purge", "--yes"), 2, "--tenant TENANT or --queue QUEUE"),
        # An empty shell variable must not widen a purge to the whole queue.
        (("purge", "-t", "", "-Q", "celery", "--yes"), 2, "cannot be empty"),
        (("purge", "-t", "acme", "-Q", "", "--yes"), 1, "no queue ''"),
        (("why", "x" * 300), 2, "256"),
        (("dead", "show", "nope"), 1, "has no 'nope'"),
        (("dead", "retry", "nope"), 1, "has no 'nope'"),
        (("dead", "drop"), 2, "--all"),
        (("stats",), 2, "did you mean 'status'"),
        (("status", "-A", "tasks"), 2, "before the command"),
        (("fleet", "--pidfile", "w.pid"), 1, "put %n"),
    ],
)
def test_bad_input_changes_nothing_and_says_why(desk, words, code, advice):
    desk.setup({"queues": {"stock": {"enabled": False}}})
    assert advice in desk.run(*words, code=code)
    assert desk.fleet.redis.exists("{fq}:overrides", "{fq}:2:queues") == 0


@pytest.mark.parametrize("target", [("--tenant", "acme"), ("--queue", "celery")])
def test_pause_holds_queued_work_until_resume(desk, target):
    desk.setup()
    desk.send("acme", 2)
    assert "2 tasks waiting" in desk.run("pause", *target)
    assert desk.start() == [] and desk.fleet.queue().held == 2
    desk.run("resume", *target)
    assert len(desk.start()) == 1


def test_purge_asks_and_then_revokes_with_no_worker(desk):
    desk.setup()
    purged = desk.send("acme", 2) + desk.send("acme", countdown=60) + desk.send("acme", queue="b")
    (kept,) = desk.send("globex")
    assert "Revoke 4 waiting tasks" in desk.run("purge", "-t", "acme", input="n\n", code=1)
    assert "--yes" in desk.run("purge", "-t", "acme", code=1)
    assert desk.fleet.queue().queued == 3
    assert "Revoked 4 tasks" in desk.run("purge", "-t", "acme", input="y\n")
    assert [result.state for result in [*purged, kept]] == ["REVOKED"] * 4 + ["PENDING"]
    desk.run("purge", "--queue", "celery", "--yes")
    assert kept.state == "REVOKED"
    assert_balanced(desk.fleet.queue())


def test_purge_names_a_result_backend_that_is_down(desk):
    desk.setup()
    desk.send("acme")
    desk.setup(backend=f"redis://127.0.0.1:{free_port()}/0")
    assert "result backend was not told" in desk.run("purge", "-t", "acme", "--yes", code=1)
    assert desk.fleet.queue().queued == 0


@pytest.mark.parametrize(
    ("enabled", "workers_policy", "warns"),
    [(True, None, True), (False, None, False), (False, "older", True)],
)
def test_eject_warns_if_workers_would_take_the_tasks_back(desk, enabled, workers_policy, warns):
    desk.setup()
    desk.send("acme", 3)
    desk.setup({"queues": {"celery": {"enabled": enabled}}})
    desk.worker(policy=workers_policy)
    output = desk.run("eject")
    assert "Moved 3 tasks" in output and desk.fleet.redis.llen("celery") == 3
    assert ("straight back in" in output) == warns


def test_dead_tasks_are_listed_shown_retried_and_dropped(desk):
    desk.setup({"max_deliveries": 1})
    first, *others = (result.id for result in desk.send("acme", 3))
    desk.start(3)
    desk.finish("lost")
    assert {task["id"] for task in desk.json("dead", "list")} == {first, *others}
    assert "2 more" in desk.run("dead", "list", "--limit", "1")
    assert "['acme']" in desk.run("dead", "show", first)
    desk.run("dead", "retry", first)
    assert [stored.task_id for stored in desk.start(3)] == [first]
    desk.run("dead", "drop", "--all", input="n\n", code=1)
    assert "Dropped 2 tasks" in desk.run("dead", "drop", "--all", "--yes")
    assert desk.json("dead", "list") == []


def bury(desk, payload):
    batch = Batch()
    batch.add([NewTask("celery", "acme", "id", "name", payload)])
    assert batch.commit(desk.broker) is None
    desk.start()
    desk.finish("undecodable")


def test_dead_show_gives_the_bytes_of_what_cannot_be_decoded(desk):
    desk.setup()
    bury(desk, envelope.pack_unreadable(b"\xff\x1b[2J\nno"))
    assert r"b'\xff\x1b[2J\nno'" in desk.run("dead", "show", "id")
    assert base64.b64decode(desk.json("dead", "show", "id")["bytes_base64"]) == b"\xff\x1b[2J\nno"


@pytest.mark.parametrize("accept", [["json"], None, ["pickle"]])
def test_dead_show_unpickles_only_what_the_app_accepts(desk, tmp_path, monkeypatch, accept):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    monkeypatch.setattr(serialization.registry, "_disabled_content_types", set())
    desk.setup(accept_content=accept)
    kind = {"content-type": "application/x-python-serialize", "content-encoding": "binary"}
    message = {"body": pickle.dumps(([Marker()], {}, {})), "headers": {}, "properties": {}, **kind}
    envelope.pack(message, task := NewTask("celery", "acme", "id", "name"))
    bury(desk, task.payload)
    shown = desk.json("dead", "show", "id")
    assert (tmp_path / "unpickled").exists() == ("args" in shown) == (accept == ["pickle"])
