import csv
import signal

import pytest
import redis

from fairqueue import Policy
from fairqueue._broker.local import local_server
from fairqueue._simulation.plan import pools_for
from fairqueue._simulation.replay import replay
from fairqueue._simulation.trace import read_trace
from tests.support.fleet import APP
from tests.support.servers import PROGRAM
from tests.support.waiting import wait_for


def test_a_quiet_tenant_passes_a_flood_of_day_long_tasks(simulate):
    fifo, fair = simulate(["0,noisy,86400"] * 10 + ["400,quiet,1"])
    assert fifo["quiet"]["wait"]["max"] == 863_600
    assert fair["quiet"]["wait"]["max"] == 86_000


def test_a_trace_may_have_its_own_column_names(simulate, tmp_path):
    (tmp_path / "trace.csv").write_text("timestamp,groupId,took\n0,a,2000\n1,b,500\n")
    options = ["--json", "--column", "tenant=groupId", "--column", "duration_ms=took"]
    _, fair = simulate([], options=options)
    assert fair["b"]["wait"]["max"] == 1


def test_two_policies_are_compared(simulate):
    _, equal, weighted = simulate(["0,a,1", "0,b,1"] * 30, "", "[tenants.b]\nweight = 3")
    assert equal["b"]["contended_share"] == pytest.approx(0.5, abs=0.03)
    assert weighted["b"]["contended_share"] == pytest.approx(0.75, abs=0.03)


def test_refusals_deferrals_and_expiries(simulate):
    policy = '[defaults]\nrate = "4/min"\n[tenants.d]\non_limit = "defer"'
    rows = ["0,r,10,2"] * 3 + ["1,e,1,1,5"] + ["100,d,1,4"] * 2
    fifo, fair = simulate(rows, policy)
    assert (fifo["r"]["refused"], fair["r"]["refused_by"]) == (0, {"rate": 1})
    assert (fifo["e"]["expired"], fair["e"]["expired"]) == (1, 1)
    assert fair["d"]["wait"]["max"] == pytest.approx(60, abs=0.01)


def test_expired_work_frees_its_place_while_every_slot_is_busy(simulate):
    rows = ["0,a,100", "1,a,1,1,5", "2,a,1", "50,a,1"]
    own = simulate(rows, "[defaults]\nmax_queued = 1")[1]["a"]
    assert (own["ran"], own["expired"], own["refused_by"]) == (2, 1, {"tenant_full": 1})


def test_patient_and_stock_queues(simulate):
    policy = "[queues.bulk]\npatient = true\n[queues.old]\nenabled = false"
    fair = simulate(["0,slow,99,,,bulk"] + ["1,a,1,,,old"] * 5 + ["1.5,b,1,,,old"], policy)[1]
    assert (fair["a"]["wait"]["max"], fair["b"]["wait"]["max"]) == (4, 4.5)


def test_a_tenants_own_alert_age_replaces_the_queues(simulate):
    policy = """
        queues.celery.alert_age = "50s"
        tenants.strict.alert_age = "5s"
        tenants.free.alert_age = "never"
    """
    rows = ["0,a,100", "1,free,1", "1,plain,1", "90,plain,1", "90,strict,1"]
    for run in simulate(rows, policy):
        late = {tenant: own["past_alert_age"] for tenant, own in run.items()}
        assert late == {"a": 0, "free": 0, "plain": 1, "strict": 1}


def test_a_replay_counts_quotas_and_writes_no_usage(tmp_path):
    (tmp_path / "t.csv").write_text("arrival,tenant,duration\n0,a,1\n5,a,1\n")
    trace, policy = read_trace(tmp_path / "t.csv"), Policy(defaults={"quota": "1/day"})
    with local_server(program=PROGRAM) as server, redis.Redis.from_url(server.url) as client:
        fates = replay(trace, policy, pools_for(trace, policy, 1), server)
        assert [fate.outcome for fate in fates] == ["ran", "quota"]
        assert client.keys("*")
        assert not client.keys("*usage*")


def test_the_table_and_the_plot(command, tmp_path):
    rows = ["0,[red]$a$,90", "1,b,1"]
    table = command(rows, options=("--plot", str(tmp_path / "waits.png"))).output
    assert "[red]$a$" in table
    assert "89.0s" in table
    assert (tmp_path / "waits.png").read_bytes().startswith(b"\x89PNG")


def test_record_writes_what_simulate_reads(fleet, runs):
    tasks = fleet.setup({"lease": "4s"})
    fleet.worker(slots=1)
    recorder = fleet.spawn("-m", "fairqueue", "-A", APP, "record", "trace.csv")
    wait_for(lambda: "Recording" in recorder.log or recorder.popen.poll(), 60)
    tasks.work.apply_async(("@late",), countdown=5, deadline=1, member="bo")
    tasks.work.apply_async(("a, b", 0.2), cost=3, deadline="1m", member="=zoë b/c")
    wait_for(lambda: "a, b" in (fleet.folder / "trace.csv").read_text())
    recorder.popen.send_signal(signal.SIGTERM)
    assert recorder.popen.wait(30) == 0
    ran, expired = csv.DictReader((fleet.folder / "trace.csv").read_text().splitlines())
    assert (ran["tenant"], ran["cost"], ran["queue"]) == ("a, b", "3", "celery")
    assert float(ran["duration_s"]) >= 0.2
    assert 50 < float(ran["deadline_s"]) < 70
    assert (expired["tenant"], expired["duration_s"]) == ("'@late", ran["duration_s"])
    assert fleet.drained().totals.accepted == 2
    assert (ran["member"], expired["member"]) == ("'=zoë b/c", "bo")
    _, fair = runs(None)
    assert (fair["tenants"].keys(), fair["tenants"]["a, b"]["ran"]) == ({"a, b", "@late"}, 1)
    assert {own["member"] for own in fair["members"]["top"]} == {"=zoë b/c", "bo"}
    wait_for(lambda: not fleet.redis.hexists("{fq}:meta", "trace"))
