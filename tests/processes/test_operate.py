"""Live control, lateness logs and the exporter, with real workers."""

import os
import pty
import select
import signal
import subprocess
import sys
import time

import pytest

from tests.cli.desk import is_inert, samples
from tests.ops.programs import fetch, metrics_url
from tests.support.fleet import APP
from tests.support.waiting import wait_for

POLICY = "[tenants.a]\nweight = {}\n"


def share_of_a(fleet, since, starts=60):
    """Of the next starts. It counts tasks and not seconds, so a slow machine gives the same."""

    def later():
        rows = [row for row in fleet.record("start") if row["at"] > since]
        return len(rows) >= starts and rows[:starts]

    return sum(row["metadata"]["tenant"] == "a" for row in wait_for(later, 60)) / starts


def replace(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


@pytest.mark.real_redis
def test_a_new_weight_moves_the_share_and_a_broken_edit_does_not(fleet, tmp_path):
    policy, by_cost = tmp_path / "fairqueue.toml", '[queues.celery]\ncharge = "cost"\n'
    policy.write_text(by_cost + POLICY.format(1))
    tasks = fleet.setup(policy, backend=False)
    for tenant in "ab" * 600:
        tasks.work.delay(tenant, 0.04)
    worker = fleet.worker(slots=2)
    assert share_of_a(fleet, 0) == pytest.approx(0.5, abs=0.06)

    fleet.fq.set_tenant("a", weight=4)
    assert share_of_a(fleet, time.time()) == pytest.approx(0.8, abs=0.06)

    fleet.fq.reset_tenant("a")
    replace(policy, by_cost + POLICY.format(0.25))
    wait_for(lambda: "Reloaded the policy" in worker.log)
    assert share_of_a(fleet, time.time()) == pytest.approx(0.2, abs=0.06)

    replace(policy, by_cost + POLICY.format('"heavy"'))
    wait_for(lambda: "was not reloaded" in worker.log)
    assert share_of_a(fleet, time.time()) == pytest.approx(0.2, abs=0.06)
    assert worker.log.count("was not reloaded") == 1


def test_a_worker_logs_once_when_a_queue_goes_late_and_once_when_it_recovers(fleet):
    tasks = fleet.setup({"lease": 4, "queues": {"celery": {"alert_age": 0.5}}})
    worker = fleet.worker(slots=1)
    tasks.hold.delay("busy", "go")
    fleet.starts(1)
    tasks.work.delay('x"\n\x1b[31m{0}%s')
    wait_for(lambda: "is late" in worker.log)
    age = fleet.queue().oldest_age
    wait_for(lambda: fleet.queue().oldest_age > age + 2.2)
    fleet.release("go")
    wait_for(lambda: "has recovered" in worker.log)
    (late,) = (line for line in worker.log.splitlines() if "is late" in line)
    assert is_inert(late) and r"""'x"\n\x1b[31m{0}%s' has waited""" in late
    assert worker.log.count("has recovered") == 1 and "(alert_age is 0.5s)" in late


def test_a_workers_late_line_says_that_the_age_is_the_tenants_own(fleet):
    tasks = fleet.setup({"lease": 4, "tenants": {"acme": {"alert_age": 0.5}}})
    worker = fleet.worker(slots=1)
    tasks.hold.delay("busy", "go")
    fleet.starts(1)
    tasks.work.delay("acme")
    wait_for(lambda: "is late" in worker.log)
    fleet.release("go")
    assert "(its own alert_age is 0.5s)" in worker.log


def test_the_exporter_counts_across_processes_and_outlives_redis(fleet, server):
    fleet.setup(backend=False)
    exporter = fleet.spawn("-m", "fairqueue", "-A", APP, "exporter", "--port", "0")
    fleet.script(
        "import os\nos.fork(), os.fork()\nfor _ in range(10): tasks.work.delay(os.getpid())"
    )
    fleet.worker(slots=3)
    url = metrics_url(exporter)
    counted = [
        ("accepted_tasks_total",),
        ("served_tasks_total", "succeeded"),
        ("run_seconds_count",),
    ]
    wait_for(lambda: {samples(fetch(url))[(*name, "celery")] for name in counted} == {40}, 60)

    second = fleet.run("fairqueue", "exporter", "--port", url.split(":")[2].split("/")[0])
    assert second.returncode == 1 and second.stderr.startswith("Error: Cannot listen")
    server.kill()
    assert samples(fetch(url)) == {("up",): 0}


def test_top_redraws_in_a_terminal_and_rides_out_an_outage(fleet, server):
    tasks = fleet.setup(backend=False)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "fairqueue", "-A", APP, "top", "--interval", "0.1"]
    env = fleet.env() | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    # A shell starts background jobs with SIGINT ignored, and that is inherited.
    top = subprocess.Popen(
        command,
        env=env,
        stdout=theirs,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    drawn = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0.1)[0]:
            drawn.extend(os.read(ours, 65536))
        return text in drawn

    try:
        wait_for(lambda: shows(b"QUEUED"), 60)
        tasks.work.delay("newcomer")
        wait_for(lambda: shows(b"newcomer"))
        server.kill()
        wait_for(lambda: shows(b"Cannot reach Redis"))
        top.send_signal(signal.SIGINT)
        wait_for(lambda: shows(b"\x1b[?1049l"), what="the screen to be given back")
        assert top.wait(30) == 0
    finally:
        top.kill()
        top.wait()
        os.close(ours), os.close(theirs)
