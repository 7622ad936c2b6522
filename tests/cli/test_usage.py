import csv
import io
import itertools
import json
import os
import subprocess
import sys
import time
from datetime import datetime, timezone

import pytest
from click.testing import CliRunner

from fairqueue import Refused
from fairqueue._broker import usage
from fairqueue._broker.publishing import Batch
from fairqueue._broker.tasks import NewTask
from fairqueue._cli import main
from tests.cli.desk import ODD_NAMES, is_inert

FORMATS = [(), ("--csv",), ("--json",)]
POLICY = {"tenants": {"acme": {"quota": "5000/month", "rate": "2000/min"}}}


def go_to(desk, day):
    desk.now = datetime.fromisoformat(f"{day}T12:00").replace(tzinfo=timezone.utc).timestamp()


def outputs(*words, code=0):
    """Standard output exactly as it was written, and standard error."""
    is_click_8_1 = "mix_stderr" in vars(CliRunner())
    runner = CliRunner(**{"mix_stderr": False} if is_click_8_1 else {})
    result = runner.invoke(main, ["-A", "desk_app", "usage", *words], catch_exceptions=False)
    assert result.exit_code == code, result.stderr
    return result.stdout_bytes.decode(), result.stderr


def seed(desk, tenants):
    for start in range(0, len(tenants), 50):
        batch = Batch()
        batch.add([NewTask("q", one, f"id-{one}", "work", b"") for one in tenants[start:][:50]])
        assert not batch.commit(desk.broker)


@pytest.fixture
def busy(desk):
    """It is 2 March 2040. February had 29 days."""

    def setup(**policy):
        desk.setup(POLICY | policy)
        go_to(desk, "2040-02-01")
        desk.send("acme", cost=1200)
        desk.start()
        desk.finish("failed", took_s=2.5)
        go_to(desk, "2040-02-29")
        desk.send("globex", cost=0.00001)
        desk.send("acme", 2, cost=1000)
        with pytest.raises(Refused):
            desk.send("acme")
        go_to(desk, "2040-03-02")
        desk.send("acme", cost=30)
        return desk

    return setup


@pytest.mark.parametrize(("today", "month"), [("2040-03-31", "2040-02"), ("2041-01-01", "2040-12")])
def test_last_is_the_month_before_this_one(busy, today, month):
    go_to(busy(), today)
    assert outputs("--month", "last", "--json") == outputs("--month", month, "--json")


def test_a_month_as_a_table(busy):
    assert busy().run("usage", "--month", "2040-02").splitlines() == [
        "Usage from 2040-02-01 to 2040-02-29, in UTC",
        "      TASKS           COST WORKER_SECONDS    FAILED     REFUSED  TENANT",
        "          3          3,200            2.5         1           1  acme",
        "          1              0              0         0           0  globex",
        "",
        "          4          3,200            2.5         1           1  in all, for 2 tenants",
    ]


def test_a_month_as_csv(busy):
    busy()
    assert outputs("--month", "2040-02", "--csv") == (
        "tenant,since,until,tasks,cost,worker_seconds,failed,refused\n"
        "acme,2040-02-01,2040-02-29,3,3200,2.5,1,1\n"
        "globex,2040-02-01,2040-02-29,1,0.00001,0,0,0\n",
        "",
    )


def test_this_month_is_the_default(busy):
    totals = {"tasks": 1, "cost": 30, "worker_seconds": 0, "failed": 0, "refused": 0}
    assert busy().json("usage") == {
        "since": "2040-03-01",
        "until": "2040-03-02",
        "tenants": [{"tenant": "acme", **totals}],
    }


def test_one_tenant_has_its_quota_rate_and_days(busy):
    desk = busy()
    assert desk.run("usage", "acme", "--month", "2040-02").splitlines() == [
        "Tenant 'acme'",
        "Quota now: 30 of 5,000 used, and 4,970 left until 2040-04-01 00:00 UTC",
        "Rate now: 1,970 left, at 2000/min",
        "",
        "Usage from 2040-02-01 to 2040-02-29, in UTC",
        "      TASKS           COST WORKER_SECONDS    FAILED     REFUSED  DAY",
        "          1          1,200            2.5         1           0  2040-02-01",
        "          2          2,000              0         0           1  2040-02-29",
        "          3          3,200            2.5         1           1  in all",
    ]
    assert desk.run("usage", "acme", "--month", "2040-02", "--csv").splitlines() == [
        "tenant,day,tasks,cost,worker_seconds,failed,refused",
        "acme,2040-02-01,1,1200,2.5,1,0",
        "acme,2040-02-29,2,2000,0,0,1",
    ]
    assert desk.json("usage", "acme") == desk.fq.usage("acme").model_dump(mode="json")
    desk.fq.set_tenant("acme", rate="5/s")
    assert "at 5/s" in desk.run("usage", "acme")


def test_no_usage_is_not_an_error(desk):
    desk.setup()
    assert desk.run("usage").startswith("No tenant used anything from")
    assert len(desk.run("usage", "--csv").splitlines()) == 1
    assert desk.json("usage")["tenants"] == []
    assert "Quota: unlimited\nRate: unlimited\n\nIt used nothing" in desk.run("usage", "acme")


@pytest.mark.parametrize(
    "month", ["2026-13", "2026-00", "26-12", "2026-12-01", "dec", "", "0000-01"]
)
def test_a_bad_month_is_a_misuse(month):
    assert "is not a year and a month, such as 2026-12" in outputs("--month", month, code=2)[1]


def test_two_formats_are_a_misuse():
    assert "not both" in outputs("--csv", "--json", code=2)[1]


@pytest.mark.parametrize("words", [*FORMATS, ("acme",)])
def test_a_month_with_no_kept_day_fails_and_prints_no_data(busy, words):
    busy(keep_usage=1)
    for month, message in [
        ("2040-02", "2040-02 is no longer kept: keep_usage is 1 day"),
        ("2040-04", "2040-04 has not begun: today is 2040-03-02"),
        ("9999-12", "has not begun"),
    ]:
        data, said = outputs("--month", month, *words, code=1)
        assert not data and message in said


@pytest.mark.parametrize(("keep_usage", "since", "tasks"), [(30, 1, 3), (29, 2, 2), (2, 29, 2)])
def test_a_month_that_is_kept_in_part_is_warned_of(busy, keep_usage, since, tasks):
    busy(keep_usage=keep_usage)
    for tenant in ([], ["acme"]):
        data, said = outputs(*tenant, "--month", "2040-02", "--json")
        found = json.loads(data)
        assert found["since"] == f"2040-02-{since:02}"
        assert (found if tenant else found["tenants"][0])["tasks"] == tasks
        assert said.startswith("Warning: This is only part of 2040-02") if since > 1 else not said


def test_with_usage_off_only_the_quota_and_the_rate_are_shown(busy):
    busy(keep_usage=0)
    for words in [*FORMATS, ("acme", "--csv")]:
        data, said = outputs(*words, code=1)
        assert not data and "keep_usage = 0" in said
    data, said = outputs("acme")
    assert "30 of 5,000 used" in data and "used nothing" not in data and "keep_usage = 0" in said
    assert json.loads(outputs("acme", "--json")[0])["quota"]["used"] == 30


@pytest.mark.parametrize("name", [*ODD_NAMES, "=1+1", "007", "'a"], ids=repr)
def test_an_odd_name_stays_text_and_can_be_read_back(desk, name):
    desk.setup(backend=False)
    desk.send(name)
    assert is_inert(table := desk.run("usage")) and len(table.splitlines()) == 5
    assert is_inert(desk.run("usage", name))
    assert desk.json("usage")["tenants"][0]["tenant"] == desk.json("usage", name)["tenant"] == name
    for tenant in ([], [name]):
        (row,) = csv.DictReader(io.StringIO(outputs(*tenant, "--csv")[0], newline=""))
        assert row["tenant"].removeprefix("'") == name.replace("\udc80", "\\udc80")
        assert row["tenant"].startswith("'") != name[0].isalpha()


@pytest.mark.parametrize("words", FORMATS)
def test_each_tenant_is_printed_once_and_before_the_rest_are_read(desk, monkeypatch, words):
    desk.setup()
    monkeypatch.setattr(usage, "_TENANTS_A_PAGE", 30)
    seed(desk, tenants := [f"org{number:03}" for number in range(100)])
    read, printed = desk.broker.read, []

    def watched(*commands):
        printed.append(sys.stdout.buffer.getvalue().count(b"org"))
        return read(*commands)

    monkeypatch.setattr(desk.broker, "read", watched)
    data, _ = outputs(*words)
    assert [f"org{rest[:3]}" for rest in data.split("org")[1:]] == tenants
    printed.append(len(tenants))
    assert max(after - before for before, after in itertools.pairwise(printed)) <= 26


def run_process(desk, *words, stdout):
    source = "import celery, fairqueue\napp = celery.Celery(broker={!r})\nfairqueue.FairQueue(app)"
    (desk.fleet.folder / "billed.py").write_text(source.format(desk.fleet.url))
    command = [sys.executable, "-m", "fairqueue", "-A", "billed", "usage", *words]
    command += ["--month", time.strftime("%Y-%m", time.gmtime(desk.now))]
    env = os.environ | {"PYTHONUNBUFFERED": ""}
    options = {"cwd": desk.fleet.folder, "env": env, "stdout": stdout, "stderr": subprocess.PIPE}
    return subprocess.run(command, **options)


@pytest.mark.parametrize("tenants", [1, 400], ids=["at the last flush", "on the way"])
def test_a_closed_pipe_ends_it_quietly(desk, tenants):
    desk.setup()
    seed(desk, [f"org{number}" for number in range(tenants)])
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as closed:
        done = run_process(desk, "--json", stdout=closed)
    assert (done.returncode, done.stderr) == (1, b"")


def test_csv_on_a_terminal_has_no_control_character(desk):
    desk.setup()
    seed(desk, ["a\x1b[31m"])
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal) as stdout:
        assert run_process(desk, "--csv", stdout=stdout).returncode == 0
        shown.readline()
        assert shown.readline().startswith(rb'"a\x1b[31m",')
