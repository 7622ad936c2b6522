"""What a newcomer gets wrong, and the commands that need no app."""

import itertools
import json
import sys

import jsonschema
import pytest
from click.testing import CliRunner

from fairqueue._broker.local import free_port, local_server
from fairqueue._cli import main
from tests.support.clusters import local_cluster
from tests.support.servers import PROGRAM

APP = """from celery import Celery
from fairqueue import FairQueue
app = Celery(broker={!r}, set_as_current=False)
"""
FAIR = APP + "fq = FairQueue(app)\n"
_numbers = itertools.count()


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CELERY_APP", raising=False)

    def run(*words, source=None, code=1):
        module = f"newcomer{next(_numbers)}"
        if source is not None:
            (tmp_path / f"{module}.py").write_text(source)
            sys.path_importer_cache.clear()
        env = {} if source is None else {"CELERY_APP": module}
        words = [word.replace("MODULE", module) for word in words]
        result = CliRunner().invoke(main, words, env=env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        assert "s3cret" not in result.output
        return result.output

    return run


@pytest.fixture
def nowhere():
    return f"redis://:s3cret@127.0.0.1:{free_port()}/0"


@pytest.mark.parametrize(
    ("app", "source", "advice"),
    [
        (None, None, "fairqueue -A tasks status"),
        ("no_such_module", None, "There is no module 'no_such_module'"),
        ("MODULE.py", "", "not a file's: try -A newcomer"),
        ("MODULE", "", "names no Celery app"),
        ("MODULE:nope", APP, "names no Celery app"),
        ("MODULE", "app = 3", "not a Celery app"),
        ("MODULE", "\nimport missing_package", ".py:2. ModuleNotFoundError"),
        ("MODULE", "None.nope", ".py:1. AttributeError"),
        ("MODULE", "def (", "SyntaxError"),
        ("MODULE", "raise ValueError({!r})", "redis://:**@127.0.0.1"),
        ("MODULE", APP, "fq = FairQueue(app)"),
        ("MODULE", APP + "FairQueue(app, dict(leas=1))", "did you mean 'lease'"),
        ("MODULE", APP + "FairQueue(app, store='x')", ".py:4. PolicyError: store must name"),
        ("MODULE", APP + "FairQueue(app, 'gone.toml')", "gone.toml: cannot read"),
        ("MODULE", FAIR, "Start it, or correct the app's broker_url"),
        ("MODULE:fq", FAIR, "Cannot reach Redis at redis://127.0.0.1"),
    ],
)
def test_one_clear_message(run, nowhere, app, source, advice):
    output = run(*(["-A", app] if app else []), "status", source=source and source.format(nowhere))
    assert advice in output and output.startswith("Error: ") and output.count("\n") <= 3


def test_a_url_that_cannot_be_parsed_is_not_quoted(run):
    assert "Percent-encode" in run("status", source=FAIR.format("redis://:s3cret/x@127.0.0.1/0"))


def test_a_socket_is_named_without_its_password(run, tmp_path):
    url = f"redis+socket://:s3cret@{tmp_path}/none.sock?virtual_host=1"
    assert "none.sock" in run("status", source=FAIR.format(url))


def test_check_pages_when_it_cannot_tell(run, nowhere):
    assert run("check", source=FAIR.format(nowhere), code=2).startswith("PAGE: Cannot reach")
    assert json.loads(run("check", "--json", code=2))["severity"] == "page"


def test_data_from_a_newer_layout(run, fleet):
    fleet.redis.hset("{fq}:meta", "layout", 99)
    assert "Upgrade fairqueue" in run("status", source=FAIR.format(fleet.url))


@pytest.mark.real_redis
def test_a_password_and_a_socket(run, tmp_path_factory):
    socket = tmp_path_factory.mktemp("s") / "r"
    with local_server(["--requirepass", "s3cret", "--unixsocket", socket], program=PROGRAM) as it:
        tcp = f"redis://:s3cret@127.0.0.1:{it.port}/0"
        for url in (tcp, f"redis+socket://:s3cret@{socket}"):
            assert "celery" in run("status", source=FAIR.format(url), code=0)
        for wrong in (tcp.replace("s3cret", "s3cret2"), it.url):
            assert "Check the user and password" in run("status", source=FAIR.format(wrong))


def test_validate(run, tmp_path):
    (policy := tmp_path / "p.toml").write_text("[tenants.acme]\nweight = 2\n")
    assert "1 tenant," in run("validate", "p.toml", code=0)
    assert json.loads(run("validate", "p.toml", "--json", code=0))["valid"]
    policy.write_text("[tenants.acme]\nwieght = 2\n")
    assert "did you mean 'weight'" in run("validate", "p.toml")
    assert "wieght" in json.loads(run("validate", "p.toml", "--json"))["errors"][0]
    assert "cannot read" in run("validate", ".")


def test_validate_warns_of_work_that_expires_before_it_can_be_late(run, tmp_path):
    (tmp_path / "p.toml").write_text(
        'plans = { slow.alert_age = "2m", pro.alert_age = 59, free.alert_age = "never" }\n'
        "tenants.acme.alert_age = 60\n"
        'queues = { short.max_wait = "1m", long.max_wait = "1h", any = {} }\n'
    )
    warning = (
        "In queue 'short', work expires at max_wait (60s) before it can be late by the alert_age "
        "of plan 'slow' (120s), tenant 'acme' (60s)."
    )
    assert f"Warning: {warning}" in run("validate", "p.toml", code=0)
    assert json.loads(run("validate", "p.toml", "--json", code=0))["warnings"] == [warning]


def test_schema(run):
    schema = jsonschema.Draft202012Validator(json.loads(run("schema", code=0)))
    assert schema.is_valid({"lease": "30s", "plans": {"pro": {"weight": 4, "rate": "10/s"}}})
    assert not schema.is_valid({"plans": {"pro": {"wieght": 4}}})


def test_every_command_has_help(run):
    for name in main.list_commands(None):
        assert name in run("--help", code=0) and "Usage:" in run(name, "--help", code=0)
    assert run("--version", code=0).startswith("fairqueue ")


@pytest.mark.real_redis
def test_a_cluster_as_the_broker(run):
    with local_cluster() as cluster:
        for node, database in itertools.product(cluster.primaries, (0, 1)):
            source = FAIR.format(f"redis://127.0.0.1:{node.port}/{database}")
            assert "cannot be Celery's broker" in run("status", source=source)
