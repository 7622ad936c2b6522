import re

import pytest

from fairqueue import Policy, Refused
from fairqueue._broker import admin
from tests.cli.desk import ODD_NAMES, is_inert

READING = [
    ("status",),
    ("top",),
    ("check",),
    ("why", "acme"),
    ("tenant", "show"),
    ("tenant", "show", "acme"),
    ("usage",),
    ("dead", "list"),
    ("resource", "show"),
    ("resource", "show", "llm"),
    ("resource", "show", "llm", "--key", "a"),
]


def row(output, first):
    return next(line.split() for line in output.splitlines() if line.startswith(f"{first} "))


def test_status_json_is_the_stats(desk):
    desk.setup()
    desk.send("acme", 3)
    desk.now += 3.2
    printed = desk.json("status")
    assert printed == desk.fq.stats().model_dump()
    assert printed["queues"]["celery"]["tenants"]["acme"]["oldest_age"] == 3.2


def test_status_shows_ages_service_and_shares(desk):
    desk.setup({"tenants": {"acme": {"weight": 3}, "tiny": {"rate": "1/h"}}})
    desk.worker()
    desk.send("acme", 5)
    desk.start(2)
    desk.finish(took_s=2)
    desk.now += 60
    desk.send("tiny")
    with pytest.raises(Refused):
        desk.send("tiny")
    desk.send("acme", countdown=3600)
    desk.now += 5
    output = desk.run("status")
    assert row(output, "celery") == ["celery", "1m05s", "4", "0", "1", "0/2", "1", "2", "1", "ok"]
    assert row(output, "acme") == ["acme", "1m05s", "3", "0", "3", "75%", "100%", "2", "0"]
    assert row(output, "tiny") == ["tiny", "5s", "1", "0", "1", "25%", "0%", "0", "1"]
    assert "Refused in celery, ever: rate 1" in output


def test_status_marks_work_with_no_worker_and_says_what_to_do(desk):
    desk.setup({"queues": {"bulk": {"patient": True}, "idle": {}}})
    desk.send("acme", queue="bulk")
    output = desk.run("status")
    assert row(output, "bulk")[-2:] == ["NO", "WORKER"]
    assert row(output, "idle")[-1] == "ok"
    assert "its app lacks `FairQueue(app)`" in " ".join(output.split())


def test_status_tells_of_stock_tasks_that_nobody_takes_in(desk):
    desk.setup()
    desk.fleet.redis.lpush("celery", "one", "two")
    assert "Celery's broker has 2 tasks" in " ".join(desk.run("status").split())


def test_status_tells_of_stock_tasks_that_a_worker_has_yet_to_take_in(desk):
    desk.setup()
    desk.worker()
    desk.fleet.redis.lpush("celery", "one", "two")
    assert "Queue 'celery' has 2 tasks more on the broker." in desk.run("status")


def test_status_shows_breakers_shedding_and_disagreement(desk):
    llm = {"limit": 3, "breaker": {"min_calls": 2}}
    desk.setup({"resources": {"llm": llm}, "queues": {"celery": {"target_wait": 1}}})
    desk.worker(policy="another")
    for _ in range(8):
        desk.tasks.ask.delay("acme")
    desk.now += 5
    desk.start(2)
    desk.finish("failed")
    output = desk.run("status")
    assert row(output, "llm") == ["llm", "0", "3", "-", "0", "-", "open"]
    assert row(output, "acme")[-2:] == row(output, "celery")[-2:] == ["shed", "3"]
    assert "disagree on the policy" in output and "another (w@test)" in " ".join(output.split())
    assert "whose breaker is open" in desk.run("why", "acme")


def test_status_says_that_a_last_producers_old_policy_passes(desk, monkeypatch):
    desk.setup()
    desk.send("acme")
    monkeypatch.setattr(desk.fq._source, "_policy", Policy(lease=20))
    said = " ".join(desk.run("status").split())
    assert "(the last producer of celery)" in said and "passes within a minute" in said
    desk.now += 60
    assert "disagree" not in desk.run("status")
    desk.worker(policy="another")
    said = " ".join(desk.run("status").split())
    assert "disagree" in said and "within a minute" not in said


def test_status_and_top_fit_a_terminal_with_many_tenants(desk):
    desk.setup(backend=False)
    desk.send("the-oldest-" + "x" * 200)
    desk.now += 1
    for number in range(250):
        desk.send(f"3f2b8c1e-9d4a-4c7e-8b1f-{number:012}")
    for command, most_lines in (("status", 35), ("top", 25)):
        lines = desk.run(command).splitlines()
        assert len(lines) <= most_lines and max(map(len, lines)) <= 80
        assert any(line.startswith("the-oldest-") for line in lines)
        assert re.search(r"\(\d+ of 251\)", "".join(lines))


@pytest.mark.parametrize(
    ("policy", "arrange", "waits_for", "words"),
    [
        ({}, lambda d: None, "own_backlog", "behind its own backlog"),
        ({}, lambda d: d.run("pause", "-t", "acme"), "tenant_pause", "tenant to be resumed"),
        ({}, lambda d: d.run("pause", "-Q", "celery"), "queue_pause", "queue to be resumed"),
        ({"max_running": 1}, lambda d: d.start(2), "max_running", "max_running of 1"),
        ({}, lambda d: d.start(2), "resource", "'llm', which is full (2 of 2 in use)"),
        ({"rate": "1/min", "on_limit": "defer"}, lambda d: d.start(2), "rate", "rate of 1/min"),
        ({"quota": "1/day", "on_limit": "defer"}, lambda d: d.start(2), "rate", "quota of 1/day"),
        ({}, lambda d: setattr(d, "now", d.now + 400), "stalled", "no task has started for 6m40s"),
        ({}, lambda d: setattr(d, "now", d.now + 10**7), "worker", "No fairqueue worker"),
    ],
)
def test_why_names_the_obstacle(desk, policy, arrange, waits_for, words):
    desk.setup({"defaults": policy, "resources": {"llm": {"limit": 2}}})
    desk.worker()
    for _ in range(5):
        desk.tasks.ask.delay("acme")
    arrange(desk)
    (reason,) = desk.json("why", "acme")["queues"]
    assert reason["waits_for"] == waits_for
    assert words in desk.run("why", "acme")


def test_why_for_a_quiet_a_scheduled_and_an_unknown_tenant(desk):
    desk.setup()
    desk.worker()
    desk.send("flood", 5)
    desk.start(2)
    desk.send("quiet")
    desk.send("later", countdown=60)
    assert "waiting for a free slot" in desk.run("why", "quiet")
    assert "1 task not yet due" in desk.run("why", "later")
    assert "has no work" in desk.run("why", "nobody")


@pytest.mark.real_redis
def test_reading_never_writes(desk):
    desk.setup({"resources": {"llm": {"limit": 1}}})
    (dead,) = desk.send("acme")
    desk.start()
    desk.finish("undecodable")
    desk.send("acme", 2, countdown=1)
    desk.now += 2
    # A replica refuses any write, even from a script. This one follows itself, and never syncs.
    server = desk.fleet.redis
    server.delete(*server.keys("*:rules:*"))  # A reader must not need its own stored.
    server.replicaof("127.0.0.1", server.config_get("port")["port"])
    for words in [*READING, ("dead", "show", dead.id)]:
        assert desk.run(*words) and desk.json(*words) is not None
    assert "fairqueue_up 1" in desk.scrape()
    desk.run("pause", "--tenant", "acme", code=1)


@pytest.mark.parametrize("name", ODD_NAMES, ids=range(len(ODD_NAMES)))
def test_an_odd_name_stays_text(desk, name):
    desk.setup(backend=False)
    queue = name.replace("\udc80", "")
    desk.fleet.app.send_task(queue, tenant=name, queue=queue, task_id=queue)
    desk.start(queue=queue)
    desk.finish("undecodable")
    desk.send(name, queue=queue)
    changes = [("tenant", "set", name, "weight=2"), ("pause", "-t", name), ("resume", "-t", name)]
    readings = [("status",), ("top",), ("why", name), ("tenant", "show"), ("dead", "list")]
    readings.append(("dead", "show", queue))
    outputs = [desk.run(*words) for words in changes]
    desk.now += 400
    outputs += [desk.run(*words) for words in readings] + [desk.run("check", code=2)]
    assert desk.json("status")["queues"][queue]["oldest_tenant"] == name
    assert admin.read_override(desk.broker, name).layer.weight == 2
    outputs.append(desk.run("purge", "-t", name, "-Q", queue, input="y\n"))
    for output in outputs:
        assert is_inert(output) and "two\n" not in output
        if name.startswith(("[", "{")):
            assert name.split()[0] in output
    others = (
        desk.run("eject"),
        desk.run("pause", "-Q", "nope", code=1),
        desk.run("status", "--json"),
    )
    assert all(map(is_inert, others))
