import logging
import subprocess

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from fairqueue import Refused
from fairqueue._broker import refusals
from fairqueue.monitoring import Collector, _metrics
from fairqueue.monitoring._shares import LiveShares
from fairqueue.monitoring._words import span
from tests.cli.desk import ODD_NAMES, is_inert, samples
from tests.ops.programs import ROOT, needs


def test_the_figures(desk):
    desk.setup({"defaults": {"max_queued": 4}, "resources": {"llm": {"limit": 3}}})
    desk.worker(slots=5)
    desk.send("late", deadline=1)
    desk.send("acme", 4)
    with pytest.raises(Refused):
        desk.send("acme")
    desk.now += 2
    for outcome in ("succeeded", "failed", "undecodable"):
        desk.start()
        desk.finish(outcome, took_s=0.5)
    desk.tasks.ask.delay("acme")
    desk.start(2)
    desk.send("acme", 3)
    desk.now += 7
    expected = {
        ("up",): 1,
        ("oldest_age_seconds", "celery"): 7,
        ("alert_age_seconds", "celery"): 300,
        ("queued_tasks", "celery"): 3,
        ("running_tasks", "celery"): 2,
        ("slots", "celery"): 5,
        ("workers", "celery"): 1,
        ("accepted_tasks_total", "celery"): 9,
        ("served_tasks_total", "succeeded", "celery"): 1,
        ("served_tasks_total", "failed", "celery"): 1,
        ("served_tasks_total", "timed_out", "celery"): 0,
        ("refusals_total", "celery", "tenant_full"): 1,
        ("expired_tasks_total", "celery"): 1,
        ("dead_tasks_total", "celery"): 1,
        ("dead_list_tasks",): 1,
        ("worker_seconds_total", "celery"): 1.5,
        ("wait_seconds_bucket", "1", "celery"): 1,
        ("wait_seconds_bucket", "2.5", "celery"): 5,
        ("run_seconds_count", "celery"): 3,
        ("tenant_oldest_age_seconds", "celery", "acme"): 7,
        ("resource_in_use", "llm"): 1,
        ("resource_limit", "llm"): 3,
        ("resource_breaker", "llm", "closed"): 1,
    }
    found = samples(desk.scrape())
    assert {key: found.get(key) for key in expected} == expected


def test_every_reason_to_refuse_has_a_series_from_the_start():
    assert set(_metrics._REASONS) == set(refusals._KINDS)


def test_tenant_series_are_the_named_and_the_worst(desk):
    desk.setup({"tenants": {"t39": {"weight": 2}}}, backend=False)
    for number in range(40):
        desk.send(f"t{number}")
        desk.now += 1
    found = samples(desk.scrape(tenants=3))
    assert {key[2] for key in found if key[0].startswith("tenant_")} == {"t0", "t1", "t2", "t39"}
    assert found["waiting_tenants", "celery"] == 40


def test_with_redis_down_there_is_only_up_0(desk, server, caplog):
    desk.setup(backend=False)
    desk.send("acme")
    registry = CollectorRegistry(auto_describe=True)
    registry.register(Collector(desk.fq))
    assert registry.get_sample_value("fairqueue_queued_tasks", {"queue": "celery"}) == 1
    server.kill()
    for _ in range(2):
        assert samples(generate_latest(registry).decode()) == {("up",): 0}
    assert [r.levelno for r in caplog.records if r.name == "fairqueue"] == [logging.WARNING]
    server.start()
    assert registry.get_sample_value("fairqueue_up") == 1


def odd_scrape(desk):
    desk.setup({"resources": {'l"l\nm': {"limit": 1}}}, backend=False)
    for name in [*ODD_NAMES, "\x1b", r"\x1b", "naïve 猫"]:
        desk.send(name, queue='q"\x1b\n')
    return desk.scrape()


def test_odd_names_stay_text_and_stay_apart(desk):
    text = odd_scrape(desk)
    tenants = {key[2] for key in samples(text) if key[0] == "tenant_weight"}
    assert is_inert(text) and len(tenants) == len(ODD_NAMES) + 3
    assert {"a\"b'c\\", "two\nlines\\x0d", "{x} {0} %s", "naïve 猫"} <= tenants


def test_promtool_accepts_the_metrics(desk):
    command = [needs("promtool"), "check", "metrics"]
    done = subprocess.run(command, input=odd_scrape(desk).encode(), capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_reference_names_every_metric(desk):
    desk.setup()
    reference = (ROOT / "docs/reference/metrics.md").read_text()
    for family in Collector(desk.fq).describe():
        assert f"`{family.name}{'_total' * (family.type == 'counter')}`" in reference


def test_live_shares_follow_the_last_readings_and_survive_a_minutes_end(desk):
    desk.setup()
    live = LiveShares(readings=1)

    def serve(tenant, took_s):
        desk.send(tenant)
        desk.start()
        desk.finish(took_s=took_s)

    serve("a", 90), serve("b", 10)
    assert live.update(desk.fleet.queue()) == {"a": 0.9, "b": 0.1}
    desk.now += 120
    serve("a", 1), serve("b", 3)
    assert live.update(desk.fleet.queue()) == {"a": 0.25, "b": 0.75}
    desk.now += 180
    assert live.update(desk.fleet.queue()) == {"a": 0.25, "b": 0.75}


def test_spans():
    seconds = [0.04, 3.21, 59.96, 61, 3599.7, 5400, 90000]
    assert [*map(span, seconds)] == ["0s", "3.2s", "1m", "1m01s", "1h", "1h30m", "1d01h"]
