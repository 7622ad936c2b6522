"""The rest of Celery, unchanged: pools, routing, control commands, events and beat."""

import threading

import pytest
from celery import group, states

from tests.support.fleet import APP, most_at_once
from tests.support.waiting import wait_for

POOLS = ["prefork", "threads", "gevent", "solo"]


@pytest.mark.short
@pytest.mark.parametrize("pool", POOLS)
def test_each_pool_runs_one_task_after_another(fleet, server, pool):
    # A freed slot that had to wait for the loop's own timeout would take hours over this.
    tasks, count = fleet.setup(task_ignore_result=True), 200 if server.is_embedded else 2000
    group(tasks.echo.s() for _ in range(count)).delay()
    worker = fleet.worker("-P", pool, slots=2)
    tasks.end_by.delay("acme", "retry")
    tasks.end_by.delay("acme", "error")
    tasks.echo.apply_async(countdown=0.3)
    assert fleet.drained().totals.finished == {"succeeded": count + 2, "failed": 1, "retried": 1}
    assert worker.stop() == 0
    assert fleet.queue().workers == 0


def test_autoscale_grows_to_its_maximum(fleet):
    tasks = fleet.setup()
    fleet.worker("--autoscale", "3,1")
    for _ in range(5):
        tasks.hold.delay("acme", "go")
    fleet.starts(3)
    assert (fleet.queue().running, fleet.queue().slots) == (3, 3)
    fleet.release("go")
    fleet.drained()
    assert most_at_once(fleet.spans()) == 3


def test_children_are_replaced_after_max_tasks_per_child(fleet):
    tasks = fleet.setup()
    fleet.worker("--max-tasks-per-child", "2", slots=2)
    assert group(tasks.add.s(n, 1) for n in range(10))().get(90) == list(range(1, 11))
    assert len({row["pid"] for row in fleet.starts()}) >= 5


@pytest.mark.short
def test_control_commands_and_events(fleet):
    tasks = fleet.setup(task_send_sent_event=True)
    worker, events = fleet.worker("-E", slots=1), []
    control = fleet.app.control

    def listen():
        with fleet.app.connection() as connection:
            receiver.append(fleet.app.events.Receiver(connection, handlers={"*": events.append}))
            receiver[0].capture(wakeup=True)

    receiver, listener = [], threading.Thread(target=listen, daemon=True)
    listener.start()
    wait_for(lambda: events)
    held = tasks.hold.delay("acme", "go")
    fleet.starts(1)
    active = control.inspect(limit=1, timeout=20).active()
    assert [task["id"] for task in active[worker.name]] == [held.id]

    elsewhere = tasks.echo.apply_async((1,), queue="later")
    control.pool_grow(1, reply=True, limit=1, timeout=20)
    control.add_consumer("later", reply=True, limit=1, timeout=20)
    assert elsewhere.get(30) == 1
    control.cancel_consumer("later", reply=True, limit=1, timeout=20)
    tasks.echo.apply_async(queue="later")
    assert tasks.echo.delay(2).get(30) == 2
    assert fleet.queue("later").queued == 1

    stale = tasks.echo.apply_async(countdown=5, deadline=1)
    fleet.release("go")

    def kinds(result):
        return {event["type"][5:] for event in events if event.get("uuid") == result.id}

    wait_for(lambda: kinds(held) == {"sent", "received", "started", "succeeded"})
    wait_for(lambda: kinds(stale) == {"sent", "revoked"})
    receiver[0].should_stop = True
    listener.join(30)


@pytest.mark.hook("Channel._size", "Channel._purge")
def test_celery_purge_and_queue_length_see_the_fair_queue(fleet):
    tasks = fleet.setup()
    results = [tasks.work.delay("acme"), tasks.echo.apply_async(countdown=3600)]
    with fleet.app.connection() as connection:
        assert connection.default_channel.queue_declare("celery", passive=True).message_count == 2
    assert "Purged 2 messages" in fleet.run("celery", "purge", "-f").stdout
    fleet.worker(slots=1)
    wait_for(lambda: [result.state for result in results] == [states.REVOKED] * 2)
    assert not fleet.starts()


def test_several_queues_take_turns_on_one_worker(fleet):
    tasks = fleet.setup(task_routes={"add": {"queue": "sums"}})
    for _ in range(10):
        tasks.echo.delay()
        tasks.add.delay(1, 1)
    fleet.worker("-Q", "celery,sums", slots=1)
    order = [row["task"] for row in fleet.starts(12)[2:12]]
    assert order in (["add", "echo"] * 5, ["echo", "add"] * 5)


def test_topics_and_broadcasts_reach_every_queue(fleet):
    tasks = fleet.setup()
    declare = (
        "from kombu import Exchange, Queue\n"
        "from kombu.common import Broadcast\n"
        "topics = Exchange('topics', 'topic')\n"
        "app.conf.task_queues = [\n"
        "    Broadcast('all'), Queue('a', topics, 'news.#'), Queue('b', topics, '#.eu')]\n"
    )
    start = "app.worker_main(['worker', '-c1', '-lINFO', '--without-mingle', '-n', '{}@test'])"
    for worker in [fleet.script(declare + start.format(name)) for name in "xy"]:
        worker.wait_until_ready()
    exec(declare, {"app": fleet.app})
    tasks.work.apply_async(("acme",), exchange="topics", routing_key="news.eu", queue="a")
    assert len(fleet.starts(2, task="work")) == 2
    assert fleet.drained("a").totals.accepted == fleet.drained("b").totals.accepted == 1
    tasks.send.apply_async(
        ("acme", tasks.echo.s().set(queue="a", routing_key="news.us")), queue="all"
    )
    assert {row["worker"] for row in fleet.starts(2, task="send")} == {"x@test", "y@test"}
    assert {row["metadata"]["tenant"] for row in fleet.starts(2, task="echo")} == {"acme"}


def test_beat_logs_a_refused_entry_and_goes_on(fleet):
    schedule = {
        "refused": {"task": "work", "args": ["full"], "schedule": 0.2},
        "fine": {"task": "echo", "schedule": 0.2, "options": {"tenant": "acme"}},
    }
    fleet.setup({"tenants": {"full": {"max_queued": 0}}}, beat_schedule=schedule)
    beat = fleet.spawn("-m", "celery", "-A", APP, "beat")
    wait_for(lambda: beat.log.count("Message Error") >= 2 and "at its bound" in beat.log)
    wait_for(lambda: (acme := fleet.queue().tenants.get("acme")) and acme.queued >= 3)


def test_tasks_held_by_celerys_own_rate_limit_leave_the_slots_free(fleet):
    tasks = fleet.setup(options={"add": {"rate_limit": "1/h"}})
    worker = fleet.worker(slots=1)
    for _ in range(3):
        tasks.add.delay(1, 1)
    assert tasks.echo.delay(1).get(30) == 1
    worker.stop()
    queue = fleet.queue()
    assert (queue.queued, queue.running) == (2, 0)


@pytest.mark.short
def test_a_task_held_for_a_rate_limit_outlives_its_worker_and_keeps_its_deadline(fleet):
    tasks = fleet.setup({"lease": "2s"}, options={"add": {"rate_limit": "1/h"}})
    doomed = fleet.worker(slots=1)
    held = [tasks.add.delay(n, 0) for n in range(3)]
    assert tasks.echo.delay(1).get(30) == 1
    doomed.kill()
    fleet.worker(slots=1, options={"add": {"rate_limit": "15/m"}})
    assert [result.get(30) for result in held] == [0, 1, 2]
    late = tasks.add.apply_async((1, 1), deadline="300ms")
    wait_for(lambda: late.state == states.REVOKED)
    assert len(fleet.starts(task="add")) == 3


def test_a_worker_refuses_to_start_with_a_broken_task_or_a_newer_layout(fleet):
    fleet.setup()
    broken = fleet.script(
        "import celery\n"
        "@celery.shared_task(tenant_from='acount')\n"
        "def export(account): ...\n"
        "app.worker_main(['worker', '-c1'])"
    )
    fleet.redis.hset("{fq}:meta", "layout", 99)
    newer = fleet.worker(slots=1, wait=False)
    for worker, message in ((broken, "did you mean 'account'"), (newer, "Upgrade fairqueue")):
        assert worker.popen.wait(60) != 0
        assert message in worker.log
        assert "Traceback" not in worker.log
