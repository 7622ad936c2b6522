"""Tasks with keys, and the runs that the tests make small and `benchmarks.flow` makes large."""

import http.client
import json
import os
import random
import signal
import time
from collections import defaultdict
from pathlib import Path
from urllib.parse import urlsplit

from fairqueue import Pushback, Use
from tests.support.tasks import note
from tests.support.waiting import wait_for

RESOURCES = {
    "host": {"limit": 2},
    "model": {"tokens": "1000/hour"},
    "search": {"limit": 8, "breaker": {"min_calls": 4, "cooldown": "1h", "errors": ["OSError"]}},
}
SECRET = "stand-in"
_DEBOUNCED_CALLER = """
import json, tests.support.flow_tasks
print("waiting")
tasks.hold.run("acme", "callers")
results = [tasks.reindex.delay("acme", {document!r}, n) for n in range({calls})]
print("sent")
print(json.dumps([result.get(90) for result in results]))
"""


def post(url, body, headers=()):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=90)
    try:
        connection.request("POST", parts.path or "/", json.dumps(body), dict(headers))
        response = connection.getresponse()
        return response, response.read()
    finally:
        connection.close()


def add_tasks(fq, tasks, folder, options):
    def task(**own):
        def decorate(function):
            name = function.__name__
            usual = {"name": name, "shared": False, "tenant_from": "account", "bind": True}
            setattr(tasks, name, fq.task(**usual | own | options.get(name, {}))(function))

        return decorate

    def mark(self, event, **fields):
        where = {"id": self.request.id, "task": self.name, "worker": self.request.hostname}
        note(folder, event, **where, metadata={}, **fields)

    def wait(until):
        if until:
            tasks.hold.run(None, until)

    def is_first_try(self):
        is_first = not (path := folder / self.request.id).exists()
        path.touch()
        return is_first

    @task(resource=Use("host", lambda account, url, **_: urlsplit(url).netloc), acks_late=True)
    def call_host(self, account, url, **event):
        post(url, event | {"worker": self.request.hostname})

    @task(resource=Use("host", "host"), ignore_result=True)
    def visit(self, account, host, until=None):
        mark(self, "start", key=host)
        wait(until)

    @task(ordered_by="key", acks_late=True, reject_on_worker_lost=True)
    def step(self, account, key, number, trouble=None, until=None):
        mark(self, "start", key=key, number=number)
        wait(until)
        time.sleep(0.02)
        if trouble == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if trouble and is_first_try(self):
            mark(self, "trouble", kind=trouble)
            if "retry" in trouble:
                retry = self.retry(countdown=0.05, throw=False)
            if "stall" in trouble:
                (folder / f"{key}@{self.request.hostname}.stalled").touch()
                time.sleep(120)
            if trouble == "retry":
                raise retry
            raise Pushback(0.05) if trouble == "pushback" else ValueError(trouble)
        mark(self, "end", key=key, number=number)

    @task(unique_by="document", debounce="1s", max_debounce="10m")
    def reindex(self, account, document, revision, until=None):
        mark(self, "start", key=document, revision=revision)
        wait(until)
        time.sleep(0.02)
        mark(self, "end", key=document)
        return revision

    @task(resource=Use("model", "key", tokens=lambda account, key, estimate, **_: estimate))
    def spend(self, account, key, estimate, **true):
        mark(self, "start", key=key)
        fq.current.settle(**true)
        return fq.current.tenant

    @task(resource=Use("model", tokens=lambda account, url, estimate, true: estimate))
    def complete(self, account, url, estimate, true):
        asked = {"user": account, "prompt": "", "answer_tokens": true}
        response, body = post(url, asked, {"Authorization": f"Bearer {SECRET}"})
        if response.status == 429:
            fq.current.settle(tokens=0)
            raise Pushback(response.headers["Retry-After"])
        fq.current.settle(tokens=json.loads(body)["tokens"])

    @task(resource=[Use("host", "key"), Use("search", "key")])
    def look_up(self, account, key, trouble=None, **pushback):
        mark(self, "start", key=key)
        if pushback and is_first_try(self):
            raise Pushback(**pushback)
        if trouble == "retry":
            raise self.retry(exc=ConnectionError("on purpose"), countdown=3600)
        if trouble:
            raise {"down": ConnectionError, "bug": KeyError}[trouble]("on purpose")

    @task()
    def push_back(self, account):
        mark(self, "start")
        raise Pushback(0.1)


def setup(fleet, policy=(), **settings):
    """`fleet.setup`, with these tasks and their resources too."""
    tasks = fleet.setup({"resources": RESOURCES, **dict(policy)}, imports=[__name__], **settings)
    add_tasks(fleet.fq, tasks, fleet.folder, fleet.settings["options"])
    return tasks


def count_out_of_order(fleet, **fields):
    """The starts that came before the end of the step before, or after the start of a later one."""
    ended = {}
    for row in fleet.record("end", task="step", **fields):
        ended.setdefault((row["key"], row["number"]), row["at"])
    latest, count = defaultdict(int), 0
    for row in fleet.record("start", task="step", **fields):
        key, number = row["key"], row["number"]
        is_early = number > 0 and ended.get((key, number - 1), float("inf")) > row["at"]
        count += is_early or number < latest[key]
        latest[key] = max(latest[key], number)
    return count


def spans(fleet, **fields):
    """(start, end) of each run that reached its end."""
    ends = {(row["id"], row["pid"]): row["at"] for row in fleet.record("end", **fields)}
    starts = {(row["id"], row["pid"]): row["at"] for row in fleet.record("start", **fields)}
    return [(starts[run], at) for run, at in ends.items()]


def run_ordered(fleet, keys, steps, kills, slots):
    """A fifth of the tasks retry or push back. `kills` of them stall, and lose their worker."""
    tasks, chance = setup(fleet, {"lease": "2s"}, backend=False), random.Random(0)
    # The second kind has sent its retry, and its worker dies before the try has ended.
    kinds = ("stall", "retry, stall")
    stalls = {(key, steps * (key + 1) // (kills + 1)): kinds[key % 2] for key in range(kills)}
    for number in range(steps):
        for key in range(keys):
            trouble = stalls.get((key, number)) or chance.choice(["retry", "pushback", *[None] * 8])
            tasks.step.apply_async(("acme", key, number, trouble), priority=chance.randrange(10))
    workers = {worker.name: worker for worker in fleet.workers(kills + 1, slots=slots)}
    for _ in range(kills):
        sign = wait_for(lambda: next(fleet.folder.glob("*.stalled"), None), 300)
        sign.unlink()
        if worker := workers.pop(sign.stem.partition("@")[2], None):
            worker.kill()
    return fleet.drained(timeout=300)


def start_debounced_callers(fleet, document, processes, calls):
    """Returns the processes once each has made its calls. They then wait for their results."""
    source = _DEBOUNCED_CALLER.format(document=document, calls=calls)
    callers = [fleet.script(source) for _ in range(processes)]
    wait_for(lambda: all("waiting" in caller.log for caller in callers), 60)
    fleet.release("callers")
    wait_for(lambda: all("sent" in caller.log for caller in callers), 60)
    return callers


def answers_of(callers):
    for caller in callers:
        assert caller.popen.wait(90) == 0, caller.log
    return [answer for caller in callers for answer in json.loads(caller.log.splitlines()[2])]


if "FAIRQUEUE_TEST_FOLDER" in os.environ:  # In one of a fleet's processes.
    from tests.support import app

    _options = json.loads(os.environ["FAIRQUEUE_TEST_SETTINGS"])["options"]
    add_tasks(app.fq, app.tasks, Path(os.environ["FAIRQUEUE_TEST_FOLDER"]), _options)
