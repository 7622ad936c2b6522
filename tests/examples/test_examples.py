"""Each example, in a copy of its folder, against a real worker."""

import csv
import json
import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from tests.support.fleet import ROOT, Process


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


class Example:
    def __init__(self, fleet, name):
        self._fleet = fleet
        self._folder = shutil.copytree(ROOT / "examples" / name, fleet.folder / name)
        own = {k: v for k, v in os.environ.items() if not k.startswith(("CELERY_", "DJANGO_"))}
        self._env = own | {"REDIS_URL": fleet.url, "STAND_IN_PORT": free_port(), "no_proxy": "*"}

    def worker(self, app, slots=2):
        command = [sys.executable, "-m", "celery", "-A", app, "worker", f"-c{slots}", "-l", "INFO"]
        process = Process([*command, "--without-mingle"], self._env, self._folder / "worker.log")
        self._fleet.processes.append(process)
        process.wait_until_ready()

    def python(self, *arguments):
        options = {"cwd": self._folder, "env": self._env, "text": True, "timeout": 90}
        return subprocess.check_output([sys.executable, *arguments], **options)


@pytest.fixture
def example(fleet):
    return lambda name: Example(fleet, name)


def test_smallest(example):
    smallest = example("smallest")
    smallest.worker("tasks")
    ready, waiting = smallest.python("send.py").splitlines()
    assert ready == "quiet.csv is ready"
    assert int(waiting.split()[0]) > 0


FASTAPI_CLIENT = """
import json
from fastapi.testclient import TestClient
from service import api, export

hobby, acme = (TestClient(api, headers={"X-API-Key": f"{n}-key"}) for n in ("hobby", "acme"))
replies = [client.post("/exports") for client in [hobby] * 4 + [acme] * 4]
replies.append(hobby.post("/exports?rows=5000"))
last = replies[7].json()["id"]
export.AsyncResult(last).get(60)
seen = [r.status_code for r in replies], "Retry-After" in replies[3].headers
print(json.dumps([*seen, acme.get(f"/exports/{last}").json()]))
"""


def test_fastapi_service(example):
    service = example("fastapi_service")
    service.worker("tasks")
    assert json.loads(service.python("-c", FASTAPI_CLIENT)) == [
        [202, 202, 202, 429, 202, 202, 202, 202, 413],
        True,
        {"state": "SUCCESS", "export": "1000 rows for acme"},
    ]


DJANGO_CLIENT = """
import json, time
from django.test import Client

client = Client(HTTP_HOST="localhost")
codes = [client.post(f"/stores/{store}/orders").status_code for store in "aaaab"]
invoiced = lambda: [o["is_invoiced"] for s in "ab" for o in client.get(f"/stores/{s}/orders").json()["orders"]]
while sum(invoiced()) < 4:
    time.sleep(0.05)
print(json.dumps([codes, invoiced()]))
"""  # noqa: E501


def test_django_project(example):
    shop = example("django_project")
    shop.python("manage.py", "migrate", "--run-syncdb")
    shop.worker("shop")
    assert json.loads(shop.python("manage.py", "shell", "-v", "0", "-c", DJANGO_CLIENT)) == [
        [201, 201, 201, 429, 201],
        [True, True, True, False, True],
    ]


def test_saas_plans(example):
    saas = example("saas_plans")
    saas.python("manage.py", "migrate", "--run-syncdb")
    saas.worker("saas")
    visit = f"import runpy; runpy.run_path({str(ROOT / 'tests/examples/saas_visit.py')!r})"
    saas.python("manage.py", "shell", "-v", "0", "-c", visit)
    rows = saas.python("-m", "fairqueue", "-A", "saas", "usage", "--csv").splitlines()[1:]
    assert [(row[0], row[4]) for row in csv.reader(rows)] == [("1", "12"), ("2", "36")]


def test_llm_fan_out(example):
    llm = example("llm_fan_out")
    llm.worker("tasks")
    wrong, right = llm.python("run.py").splitlines()
    assert int(re.search(r"(\d+) timed out", wrong)[1]) > 0
    assert right == "fq.fan_out: 16 ok, 0 timed out"


def test_webhooks(example):
    webhooks = example("webhooks")
    webhooks.worker("tasks", slots=6)
    output = webhooks.python("run.py")
    assert re.findall(r"got (.*)", output) == ["[0, 1, 2, 3, 4]"] * 6
    assert max(map(int, re.findall(r"at most (\d+)", output))) == 2


def test_reindex(example):
    reindex = example("reindex")
    reindex.worker("tasks")
    assert reindex.python("run.py").splitlines() == [
        f"{document}: 50 edits, indexed at [50], callers got {{50}}"
        for document in ("handbook", "roadmap")
    ]


def test_llm_provider(example):
    llm = example("llm_provider")
    llm.worker("tasks", slots=4)
    ours, theirs = llm.python("run.py").splitlines()
    assert ours.startswith("our key: 30 answers, 0 got a 429")
    assert theirs.startswith("globex-1: 15 answers, 0 got a 429")
