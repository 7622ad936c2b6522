"""Edits of the policy file, on real workers and through the real command."""

import json
import logging
import threading

import pytest

from fairqueue import PolicyError, QuotaExceeded
from fairqueue._broker import policies
from fairqueue._policy import source
from tests.support.waiting import wait_for

POLICY = """\
[plans.trial]
quota = "2/month"
weight = 3

[tenants.big]
weight = 7

[queues.celery]
alert_age = "2h"

[resources.llm]
limit = 1
"""
# The app of the other tests defines its `ask` task only if the policy has the resource.
APP = """\
from tests.support.app import app, fq

app.conf.imports = ["later"]

@fq.task(name="early", resource="llm")
def early(): ...
"""
LATER = """\
from celery import Task, shared_task
from tests.support.app import app

@shared_task(name="later", resource="llm")
def later(): ...

class ByClass(Task):
    name, resource = "by_class", "llm"

class Unrelated(Task):
    name, resource = "unrelated", "s3"

app.register_task(ByClass())
app.register_task(Unrelated())
"""


def many_tenants(count):
    return "".join(f"[tenants.t{n}]\nweight = 2\n" for n in range(count))


@pytest.fixture
def save(fleet, monkeypatch):
    """Sets the app up on a policy file, and gives the function that replaces the file."""
    monkeypatch.setattr(source, "_RECHECK_S", 0)
    path, draft = fleet.folder / "fairqueue.toml", fleet.folder / "draft.toml"

    def save(text):
        draft.write_text(text)
        draft.replace(path)

    save(POLICY)
    fleet.setup(path)
    (fleet.folder / "mine.py").write_text(APP)
    (fleet.folder / "later.py").write_text(LATER)
    return save


def command(fleet, *words, code=0):
    done = fleet.run("fairqueue", "-A", "mine", *words)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def flat(text):
    return " ".join(text.split())


def test_a_renamed_plan_keeps_its_last_settings_and_is_reported(fleet, save, caplog):
    says = "no [plans.trial], but overrides name it for 'acme'. That plan's last settings apply"
    fleet.fq.set_tenant("acme", plan="trial")
    worker = fleet.worker(slots=1)
    fleet.tasks.work.delay("acme").get(30)
    save(POLICY.replace("trial", "starter"))
    fleet.tasks.work.delay("acme").get(30)
    with pytest.raises(QuotaExceeded):
        fleet.tasks.work.delay("acme")
    assert fleet.queue().tenants["acme"].weight == 3
    wait_for(lambda: says in worker.log and says in caplog.text)
    next_worker = fleet.worker(slots=1)
    wait_for(lambda: says in next_worker.log)
    assert says in flat(command(fleet, "status").stdout)
    assert says in json.loads(command(fleet, "status", "--json").stdout)["warnings"][0]
    assert command(fleet, "check", code=1).stdout.startswith(f"TICKET: The policy has {says}")
    assert "2/month" in command(fleet, "tenant", "show", "acme").stdout
    fleet.fq.set_tenant("acme", plan="starter")
    assert command(fleet, "check").stdout.startswith("OK")


def test_a_plan_whose_settings_were_never_kept_gives_way_to_the_default_plan(fleet, save):
    fleet.fq.set_tenant("acme", plan="trial")
    fleet.redis.hdel("{fq}:meta", "plan:trial")  # As in data from release 0.1.0.
    free = '[defaults]\nplan = "free"\n[plans.free]\nquota = "1/month"\nweight = 5'
    save(POLICY.replace("trial", "starter") + free)
    fleet.tasks.work.delay("acme")
    with pytest.raises(QuotaExceeded):
        fleet.tasks.work.delay("acme")
    assert fleet.queue().tenants["acme"].weight == 5
    (missing,) = policies.missing_plans(fleet.fq._broker, fleet.fq._broker.policy())
    assert "The plan that the policy gives them applies" in str(missing)


@pytest.mark.parametrize("tenants", [0, 2000], ids=["small", "large"])
def test_an_edit_that_drops_a_resource_of_a_task_is_rejected(fleet, save, tenants):
    worker = fleet.worker(slots=3)
    save(POLICY.replace("llm", "gpt") + many_tenants(tenants))
    wait_for(lambda: "task ask: resource: the policy has no [resources.llm]" in worker.log)
    held = [fleet.tasks.ask.delay("a", until="go") for _ in range(2)]
    assert fleet.tasks.work.delay("a").get(30) == "a"
    assert len(fleet.starts(1, task="ask")) == 1
    fleet.release("go")
    assert [result.get(30) for result in held] == ["a", "a"]
    assert worker.log.count("was not reloaded") == 1
    assert json.loads(command(fleet, "status", "--json").stdout)["resources"].keys() == {"llm"}
    save(POLICY + "[resources.gpt]\nlimit = 2")
    wait_for(lambda: "Reloaded the policy" in worker.log)


def test_a_resource_that_no_task_names_may_go(fleet, save):
    save(POLICY + "[resources.spare]\nlimit = 2")
    assert "spare" in fleet.fq.stats().resources
    save(POLICY)
    assert "spare" not in fleet.fq.stats().resources


def test_validate_finds_both_renames_before_and_after_the_edit(fleet, save):
    fleet.fq.set_tenant("acme", plan="trial")
    fleet.tasks.work.delay("acme")
    assert "fairqueue.toml is valid" in command(fleet, "validate").stdout
    renamed = POLICY.replace("trial", "starter").replace("llm", "llms")
    (fleet.folder / "next.toml").write_text(renamed)
    before = command(fleet, "validate", "next.toml", code=1).stderr
    save(renamed)
    after = json.loads(command(fleet, "validate", "--json", code=1).stdout)["errors"]
    assert [line.split(":")[0] for line in after[:-1]] == [
        "task by_class",
        "task early",
        "task later",
    ]
    assert "did you mean 'llms'?" in after[0] and "[plans.trial]" in after[-1]
    assert all(line in before for line in after)
    assert "task early: resource" in command(fleet, "status").stderr


def test_validate_says_what_it_could_not_check_without_redis(fleet, server, save):
    server.kill()
    assert "Overrides were not checked. Cannot reach" in command(fleet, "validate").stderr


def test_reading_commands_use_the_fleets_policy_when_the_file_is_broken(fleet, save):
    fleet.worker(slots=1)
    fleet.tasks.work.delay("big").get(30)
    save(POLICY.replace("weight = 7", "wieght = 7"))
    for words in ("top", "check", "why big", "tenant show", "tenant show big", "dead list"):
        done = command(fleet, *words.split(), "--json")
        assert json.loads(done.stdout) is not None
        assert done.stderr.startswith("Warning: ") and "did you mean 'weight'" in done.stderr
    stats = json.loads(command(fleet, "status", "--json").stdout)
    queue = stats["queues"]["celery"]
    assert (queue["alert_age"], queue["tenants"]["big"]["weight"]) == (7200, 7)
    assert list(stats["resources"]) == ["llm"] and len(stats["policies"]) == 1
    for words in ("tenant set big weight=2", "pause -t big", "worker", "validate"):
        assert "did you mean 'weight'" in command(fleet, *words.split(), code=1).stderr


def test_reading_commands_work_on_a_broken_file_that_redis_has_never_seen(fleet, save):
    save("[plans")
    done = command(fleet, "status")
    assert "celery" in done.stdout
    assert "not valid TOML" in done.stderr and "uses the default policy" in done.stderr
    with pytest.raises(PolicyError):
        source.PolicySource(fleet.folder / "fairqueue.toml")


def test_calls_go_on_while_a_large_policy_is_read_and_find_its_rules_stored(
    fleet, save, monkeypatch, caplog
):
    may_end, readers, read = threading.Event(), [], source.read_policy

    def read_slowly(path):
        readers.append(threading.current_thread())
        assert may_end.wait(60)
        return read(path)

    monkeypatch.setattr(source, "read_policy", read_slowly)
    caplog.set_level(logging.INFO, "fairqueue")
    save(POLICY + many_tenants(2000))
    for _ in range(5):
        fleet.tasks.work.delay("t1")
    assert fleet.queue().tenants["t1"].weight == 1
    may_end.set()
    wait_for(lambda: "Reloaded the policy" in caplog.text)
    assert len(readers) == 1 and readers[0] is not threading.current_thread()
    digest = fleet.fq._broker.current_rules().digest.decode()
    assert fleet.redis.hexists(f"{{fq}}:2:rules:{digest}", "top")
    assert fleet.queue().tenants["t1"].weight == 2


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_worker_takes_up_a_large_policy(fleet, save, pool):
    worker = fleet.worker("-P", pool, slots=2)
    save(POLICY + many_tenants(2000) + "[tenants.bad]\nweight = 0")
    wait_for(lambda: "tenants.bad.weight: 0 is too small" in worker.log)
    save(POLICY + many_tenants(2000))
    wait_for(lambda: "Reloaded the policy" in worker.log)
    assert fleet.tasks.work.delay("t1").get(30) == "t1"
    assert "Traceback" not in worker.log


def test_a_plans_last_settings_are_those_that_it_was_rolled_back_to(fleet, save):
    fleet.fq.set_tenant("acme", plan="trial")
    for text in (POLICY.replace("2/month", "1/month"), POLICY, POLICY.replace("trial", "starter")):
        save(text)
        fleet.tasks.work.delay("other")
    for _ in range(2):
        fleet.tasks.work.delay("acme")
    with pytest.raises(QuotaExceeded, match="quota of 2"):
        fleet.tasks.work.delay("acme")
