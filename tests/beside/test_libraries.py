"""Beside the real celery-once and Flower, as the manual describes them."""

import contextlib
import json
from urllib.request import ProxyHandler, build_opener

import pytest

from fairqueue._broker.local import free_port
from tests.docs.test_samples import samples
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis
ONCE_TASKS = """
import celery_once, once
from tests.support.app import app, fq

app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {"url": app.conf.broker_url}}

@fq.task(base=celery_once.QueueOnce, tenant_from="account")
def plain(account): ...

@fq.task(base=once.FairOnce, tenant_from="account")
def mended(account): ...
"""
ONCE_CALLS = """
import contextlib, fairqueue
from once_tasks import plain, mended

for task in (plain, mended):
    with contextlib.suppress(fairqueue.QueueFull):
        task.delay("full")
    task.apply_async(("late",), countdown=1, deadline=0)
    task.apply_async(("revoked",), countdown=3600).revoke()
"""


def test_the_manuals_base_class_frees_the_locks_that_celery_once_would_keep(fleet):
    fleet.setup({"tenants": {"full": {"max_queued": 0}}})
    (fleet.folder / "once.py").write_text(samples("docs/how-to/beside.md", "python")[0])
    (fleet.folder / "once_tasks.py").write_text(ONCE_TASKS)
    calls = fleet.script(ONCE_CALLS)
    assert calls.popen.wait(60) == 0, calls.log
    fleet.worker("--include", "once_tasks", slots=1)
    assert fleet.drained().totals.expired == 2
    wait_for(lambda: not fleet.redis.keys("qo_*mended*"))
    assert sorted(fleet.redis.keys("qo_*")) == [
        b"qo_once_tasks.plain_account-full",
        b"qo_once_tasks.plain_account-late",
        b"qo_once_tasks.plain_account-revoked",
    ]


def test_flower_sees_tasks_and_revokes_them_and_shows_the_queue_as_empty(fleet, monkeypatch):
    tasks, port = fleet.setup(), free_port()
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")
    fleet.worker("-E", slots=1)
    fleet.spawn("-m", "celery", "-b", fleet.url, "flower", "--address=127.0.0.1", f"--port={port}")

    def api(path, data=None):
        with contextlib.suppress(OSError):
            url = f"http://127.0.0.1:{port}/api/{path}"
            with build_opener(ProxyHandler({})).open(url, data, timeout=60) as reply:
                return json.load(reply)
        return {}

    def is_seen(result):
        result.get(60)
        return any(task["state"] == "SUCCESS" for task in api("tasks").values())

    wait_for(lambda: is_seen(tasks.echo.delay()), 60)
    waiting = tasks.echo.apply_async(countdown=3600)
    (queue,) = wait_for(lambda: api("workers?refresh=1") and api("queues/length")["active_queues"])
    assert (queue["name"], queue["messages"], fleet.queue().scheduled) == ("celery", 0, 1)
    assert api(f"task/revoke/{waiting.id}", b"")
    wait_for(lambda: fleet.redis.zscore("{fq}:2:revoked", waiting.id) or waiting.ready())
