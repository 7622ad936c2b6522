"""The app of the process-level tests. A test and its workers build it from the same settings."""

import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

from celery import Celery, Task, exceptions

from fairqueue import FairQueue, Pushback


def note(folder, event, **fields):
    """The tasks' own record, kept outside Redis."""
    line = json.dumps({"event": event, "at": time.time(), "pid": os.getpid(), **fields})
    with open(Path(folder, "record.jsonl"), "a") as record:
        record.write(line + "\n")


def build(folder, settings):
    folder = Path(folder)
    app = Celery("fleet", broker=settings["url"], backend=settings["backend"])
    app.conf.update(broker_connection_retry_on_startup=True, **settings["conf"])
    # An earlier release runs this too, and takes no store.
    store = {"store": settings["store"]} if settings.get("store") else {}
    fq = FairQueue(app, settings["policy"], **store) if settings["fair"] else None
    resources = fq._broker.policy().resources if fq else {}

    class Recorded(Task):
        def before_start(self, task_id, args, kwargs):
            request = self.request
            metadata = (request.properties or {}).get("fairqueue", {})
            again = bool((request.delivery_info or {}).get("redelivered"))
            where = {"id": task_id, "task": self.name, "worker": request.hostname}
            note(folder, "start", **where, args=repr(args), metadata=metadata, again=again)

        def __call__(self, *args, **kwargs):
            value = self.run(*args, **kwargs)
            note(folder, "end", id=self.request.id, task=self.name)
            return value

    tasks = SimpleNamespace()

    def task(**options):
        def decorate(function):
            name = function.__name__
            mine = {"name": name, "base": Recorded, "shared": False}
            made = (fq or app).task(**mine, **options | settings["options"].get(name, {}))(function)
            setattr(tasks, name, made)
            return made

        return decorate

    @task(tenant_from="account")
    def work(account, seconds=0):
        time.sleep(seconds)
        return account

    @task(tenant_from="account")
    def hold(account, until):
        """Runs until the test calls `fleet.release(until)`."""
        while not (folder / f"{until}.released").exists():
            time.sleep(0.01)
        return account

    @task()
    def add(a, b):
        return a + b

    @task()
    def echo(value=None):
        return value

    @task()
    def total(values):
        return sum(values)

    @task()
    def errback(task_id):
        return task_id

    @task(bind=True, tenant_from="account")
    def end_by(self, account, how, **options):
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "hang":
            time.sleep(60)
        if how == "retry" and self.request.retries < options.pop("times", 1):
            raise self.retry(exc=KeyError("again"), **{"countdown": 0, "max_retries": 9, **options})
        if how in ("requeue", "pushback") and not (mark := folder / self.request.id).exists():
            mark.touch()
            raise Pushback(**options) if how == "pushback" else exceptions.Reject(requeue=True)
        errors = {"error": ValueError, "reject": exceptions.Reject, "ignore": exceptions.Ignore}
        if how in errors:
            raise errors[how]("on purpose")
        return account

    @task(bind=True, tenant_from="account")
    def send(self, account, signature, how="delay", until=None):
        """Sends a signature from inside a task."""
        if until:
            hold.run(account, until)
        signature = app.signature(signature)
        if how == "replace":
            return self.replace(signature)
        if how == "add_to_chord":
            return self.add_to_chord(signature) and 0
        if how == "fan_out":
            return fq.fan_out(signature.tasks, width=2).id
        return signature.delay().id

    if "llm" in resources:

        @task(tenant_from="account", resource="llm")
        def ask(account, seconds=0, until=None):
            time.sleep(seconds)
            return hold.run(account, until) if until else account

    return app, fq, tasks
