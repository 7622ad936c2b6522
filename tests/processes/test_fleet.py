"""`fairqueue fleet`, `fairqueue worker`, and the fleet in workers/."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cli.desk import samples
from tests.ops.programs import fetch, metrics_url
from tests.support.fleet import APP, ROOT, Process
from tests.support.waiting import wait_for

POLICY = {"queues": {"bulk": {"patient": True, "concurrency": 2}}}
QUICK = ("--without-mingle", "--without-gossip", "-linfo")


def start(fleet, *options):
    process = fleet.spawn("-m", "fairqueue", "-A", APP, "fleet", *QUICK, *options)
    wait_for(lambda: process.log.count(" ready.") == 2, 60)
    return process


def pids(process, role):
    return [int(pid) for pid in re.findall(rf"Started {role} as process (\d+)", process.log)]


@pytest.mark.parametrize("how", ["sigterm", "ctrl-c"])
def test_patient_work_runs_beside_a_full_pool_and_shutdown_is_warm(fleet, how):
    tasks = fleet.setup(POLICY)
    process = start(fleet, "-c", "1")
    wait_for(lambda: [queue.workers for queue in fleet.fq.stats().queues.values()] == [1, 1])
    workers = fleet.fq.stats().workers
    assert [(w.hostname.split("@")[0], w.queues, w.slots) for w in workers] == [
        ("patient-bulk", ["bulk"], 2),
        ("urgent", ["celery"], 1),
    ]
    running, _ = (tasks.hold.delay("acme", "go") for _ in range(2))
    fleet.starts(1)
    assert tasks.work.apply_async(("acme",), queue="bulk").get(30) == "acme"

    process.signal_all(signal.SIGINT) if how == "ctrl-c" else process.popen.terminate()
    wait_for(lambda: "patient-bulk has stopped" in process.log)
    assert process.popen.poll() is None
    fleet.release("go")
    assert process.popen.wait(60) == 0
    assert running.get(30) == "acme" and fleet.queue().queued == 1


@pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux tells a child of its parent's death"
)
def test_a_worker_that_dies_is_restarted_and_none_outlives_the_fleet(fleet):
    tasks = fleet.setup(POLICY)
    process = start(fleet, "-Pthreads", "-c1")
    os.kill(pids(process, "patient-bulk")[0], signal.SIGKILL)
    wait_for(lambda: len(pids(process, "patient-bulk")) == 2)
    assert tasks.work.apply_async(("acme",), queue="bulk").get(60) == "acme"
    assert len(pids(process, "urgent")) == 1

    children = psutil.Process(process.popen.pid).children()
    process.popen.kill()

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(children) == 2 and wait_for(lambda: all(map(is_gone, children)))


def test_a_worker_that_cannot_start_stops_the_fleet(fleet):
    fleet.setup(POLICY)
    done = fleet.run("fairqueue", "fleet", *QUICK, "--concurrency", "many")
    assert done.returncode == 2 and "urgent cannot start" in done.stderr


def test_the_procfile_runs_a_copy_of_the_fleet(fleet, tmp_path):
    folder = shutil.copytree(ROOT / "workers", tmp_path / "workers")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "REDIS_URL": fleet.url, "EXPORTER_PORT": "0"}
    started = {}
    for name, line in re.findall(r"(\w+): (.*)", (folder / "Procfile").read_text()):
        started[name] = Process(["sh", "-c", f"exec {line}"], env, folder / f"{name}.log")
        fleet.processes.append(started[name])
    send = "import tasks\nfor task in tasks.notify, tasks.rebuild_index: task.delay('a').get(60)"
    subprocess.run([sys.executable, "-c", send], env=env, cwd=folder, check=True)
    url, slots = metrics_url(started["exporter"]), {("slots", "celery"): 4, ("slots", "bulk"): 2}
    wait_for(lambda: slots.items() <= samples(fetch(url)).items())
    wait_for(lambda: "rebuilt the index" in started["patient"].log)
    for process in started.values():
        process.popen.terminate()
    assert [process.popen.wait(60) for process in started.values()] == [0, 0, 0]
