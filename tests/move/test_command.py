"""`fairqueue move` as its user sees it."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading

import pytest

from fairqueue._broker import admin, usage
from fairqueue._broker.local import free_port, local_server
from fairqueue._broker.move.rounds import Move
from fairqueue._celery.fan_out.run import Run
from fairqueue._policy.model import TenantPolicy
from tests.cli.desk import desk  # noqa: F401
from tests.support import flow_tasks
from tests.support.fleet import APP
from tests.support.servers import PROGRAM
from tests.support.virtual import World
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis


def test_it_says_what_is_left_and_what_to_do(desk):  # noqa: F811
    desk.setup()
    desk.broker.clock = None
    new = desk.fleet.url[:-1] + "1"
    task = desk.flow_task(ordered_by="key")
    for key in "aab":
        task.delay("acme", key)
    desk.start()
    last = desk.run("move", "--to", new, "--wait", "0", code=3).splitlines()[-1]
    assert last == (
        f"Moved 1 task. {desk.fleet.url} has tasks left: 1 waiting, 1 running. "
        "Run the same command again to finish."
    )
    (warning,) = desk.json("status")["warnings"]
    assert f"A move to {new} is unfinished. It holds 1 key" in warning
    assert "! A move to" in desk.run("status")
    assert "--abandon" in desk.run("move", "--to", new[:-1] + "2", code=1)
    desk.finish()
    assert desk.run("move", "--to", new).endswith(f"1 task. Nothing is left in {desk.fleet.url}.\n")
    assert "warnings" not in desk.json("status")
    assert "No move" in desk.run("move", "--abandon")
    assert "Moved 2 tasks." in desk.run("move", "--from", new)
    assert desk.fleet.queue().queued == 2


def test_wrong_arguments_say_what_to_do(desk, cluster):  # noqa: F811
    desk.setup()
    url, node = desk.fleet.url, f"127.0.0.1:{cluster.nodes[0].port}"
    for words, code, advice in [
        ((), 2, "--to URL"),
        (("--to", url, "--wait", "soon"), 2, "--wait"),
        (("--to", url, "--abandon"), 2, "only --from"),
        (("--to", url.replace("127.0.0.1", "localhost")), 1, "same store"),
        (("--to", ""), 1, "--to: "),
        (("--from", "amqp://:secret@127.0.0.1"), 1, "--from: store must name a Redis"),
        (("--to", f"redis://:secret@127.0.0.1:{free_port()}"), 1, "correct --to"),
        (("--to", url.replace("//", "//nobody:secret@")), 1, "password in --to"),
        (("--to", f"redis://{node}"), 1, "redis+cluster://"),
    ]:
        output = desk.run("move", *words, code=code)
        assert advice in output
        assert "secret" not in output


def test_a_terminal_gets_one_line_that_changes(fleet):
    fleet.setup().work.delay("acme")
    command = [sys.executable, "-m", "fairqueue", "-A", APP, "move", "--follow", "--to"]
    ours, theirs = pty.openpty()
    with subprocess.Popen([*command, fleet.url[:-1] + "1"], env=fleet.env(), stdout=theirs) as move:
        os.close(theirs)
        try:
            shown = b""
            while b"Nothing is left." not in shown:
                shown += os.read(ours, 1000)
        finally:
            move.send_signal(signal.SIGINT)
    os.close(ours)
    assert move.returncode == 0
    assert shown.count(b"\n") == 1
    assert shown.endswith(b"\r\x1b[KMoved 1 task. Nothing is left.")


def test_a_live_system_moves_to_a_cluster_though_the_command_is_killed(fleet, cluster):
    accounts, new = [f"account{number}" for number in range(6)], World(cluster.url)
    tasks = flow_tasks.setup(fleet, {"defaults": {"quota": "100000/month"}}, backend=False)
    new.policy, new.broker.clock = fleet.fq._broker.policy(), None
    workers = [fleet.worker(wait=False), fleet.worker(wait=False, store=cluster.url)]
    old_worker, new_worker = (worker.wait_until_ready() for worker in workers)
    fleet.fq.set_tenant(accounts[0], weight=3)
    steps, plain, is_done = [0], [], threading.Event()

    def produce():
        while not is_done.wait(0.05 if steps[0] > 40 else 0):
            for account in accounts:
                trouble = "retry" if steps[0] % 20 == 3 else None
                tasks.step.delay(account, account, steps[0], trouble)
            plain.append(tasks.work.delay(accounts[steps[0] % 6]).id)
            steps[0] += 1

    def start_move():
        return fleet.spawn(
            "-u", "-m", "fairqueue", "-A", APP, "move", "--to", cluster.url, "--follow"
        )

    def wait_for_more_on(worker, count):
        fleet.starts(len(fleet.record("start", worker=worker.name)) + count, worker=worker.name)

    (producer := threading.Thread(target=produce)).start()
    try:
        wait_for_more_on(old_worker, 20)
        move = start_move()
        wait_for_more_on(new_worker, 30)
        move.kill()
        wait_for_more_on(old_worker, 10)
        status = json.loads(fleet.run("fairqueue", "status", "--json").stdout)
        assert "is unfinished" in status["warnings"][0]
        move = start_move()
        wait_for(lambda: "Moved" in move.log)
        then = tasks.echo.s().set(task_id="then")
        run = fleet.fq.fan_out([tasks.add.s(n, n) for n in range(6)], width=2, then=then)
        assert [item.value for item in run.get(60).items] == [0, 2, 4, 6, 8, 10]
        fleet.starts(1, id="then")
        wait_for_more_on(new_worker, 30)
    finally:
        is_done.set()
        producer.join()
    old_worker.stop()
    wait_for(lambda: move.log.endswith("Nothing is left.\n"), 60)
    assert move.stop() == 0
    wait_for(lambda: len(fleet.record("end")) >= 7 * steps[0] + 7, 90)

    assert sorted(row["id"] for row in fleet.record("end", task="work")) == sorted(plain)
    for account in accounts:
        assert [row["number"] for row in fleet.record("end", key=account)] == list(range(steps[0]))
    assert flow_tasks.count_out_of_order(fleet) == 0
    assert len(fleet.record("start", id="then")) == 1
    assert Run(fleet.app, new.broker, run.id).get(0) == run.get(0)
    used = [usage.read(new.broker, account, None, None) for account in accounts]
    assert sum(one.tasks for one in used) == 7 * steps[0]
    assert [one.quota.used for one in used] == [one.cost for one in used]
    assert admin.read_override(new.broker, accounts[0]).layer.weight == 3
    assert fleet.drained().totals.ejected > 0


def test_while_the_new_store_is_away_the_old_one_works(fleet):
    tasks, old = fleet.setup(), World(fleet.url)
    old.broker.clock = None
    with local_server(["--appendonly", "yes", "--appendfsync", "always"], program=PROGRAM) as new:
        move = fleet.spawn("-u", "-m", "fairqueue", "-A", APP, "move", "--to", new.url, "--follow")
        wait_for(lambda: "Nothing is left" in move.log)
        assert "has no worker" in move.log
        new.kill()
        tasks.work.delay("acme")
        wait_for(lambda: "cannot be reached" in move.log)
        stays = tasks.work.delay("acme")
        while (started := wait_for(lambda: old.start(1, "celery")))[0].id != stays.id:
            old.finish(*started)
        old.finish(*started)
        new.start()
        tasks.work.delay("acme")
        wait_for(lambda: move.log.endswith("Nothing is left.\n"))
        assert move.stop() == 0
        counts = old.counts("celery")
        assert World(new.url).queue("celery")["queued"] == counts["ejected"] >= 1
        assert counts["ejected"] + counts["finished:succeeded"] == 3


def test_a_conflict_that_the_last_copy_finds_is_warned_of(desk, monkeypatch):  # noqa: F811
    desk.setup()
    new, settle = World(desk.fleet.url[:-1] + "1"), Move.settle

    def settle_after_changes(move):
        admin.set_override(desk.broker, "acme", TenantPolicy(weight=2))
        admin.set_override(new.broker, "acme", TenantPolicy(weight=3))
        return settle(move)

    monkeypatch.setattr(Move, "settle", settle_after_changes)
    assert "changed the weight of tenant 'acme'" in desk.run("move", "--to", new.url)
