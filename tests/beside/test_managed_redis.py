"""Servers that deny commands or lack them, and the manual's ACL line."""

import re

import pytest
import redis
from celery import chord, group
from kombu.exceptions import OperationalError

from fairqueue._broker.local import local_server
from tests.support.fleet import ROOT, Fleet
from tests.support.servers import PROGRAM

pytestmark = [pytest.mark.real_redis, pytest.mark.short]
(ACL_LINE,) = re.findall("^ACL SETUSER .*", (ROOT / "docs/how-to/beside.md").read_text(), re.M)


def as_user(server, tmp_path, line):
    redis.Redis(port=server.port).execute_command(*line.split())
    return Fleet(f"redis://celery:PASSWORD@127.0.0.1:{server.port}/0", tmp_path)


@pytest.mark.parametrize("prefix", ["", "app:"])
def test_the_manuals_acl_line_is_enough(server, tmp_path, prefix):
    with as_user(server, tmp_path, ACL_LINE.replace("~*", f"~{prefix}*")) as fleet:
        options = {"global_keyprefix": prefix}
        tasks = fleet.setup(
            {"resources": {"llm": {"limit": 1}}, "defaults": {"rate": "100/s", "quota": "99/day"}},
            broker_transport_options=options,
            result_backend_transport_options=options,
        )
        worker, fq = fleet.worker(slots=2), fleet.fq
        assert chord([tasks.add.s(1, 1)] * 2)(tasks.total.s()).get(60) == 4
        assert fq.fan_out([tasks.ask.s("acme")], then=tasks.echo.s()).get(60).ok == 1
        with pytest.raises(Exception, match="expired"):
            tasks.echo.apply_async(countdown=1, deadline=0).get(60)
        with fq.slot("llm"):
            assert fq.limiter("api", rate="1/h", on_error="closed").allow()
        fq.set_tenant("acme", weight=2)
        fleet.app.control.revoke("some-id")
        assert fleet.run("fairqueue", "status").returncode == 0
        assert worker.stop() == 0
    denied = {row["object"] for row in redis.Redis(port=server.port).acl_log()}
    # redis-py tries some `CLIENT` commands as it connects, and does without them.
    assert {name for name in denied if not name.startswith("client")} == set()


def assert_everything_names(fleet, cause):
    tasks = fleet.setup(backend=False)
    with pytest.raises(OperationalError, match=cause):
        tasks.echo.delay()
    with pytest.raises(redis.ResponseError, match=cause):
        fleet.fq.limiter("api", rate="1/h", on_error="open").allow()
    status, worker = fleet.run("fairqueue", "status"), fleet.worker(wait=False)
    assert (status.returncode != 0, worker.popen.wait(60) != 0) == (True, True)
    for output in (status.stderr, worker.log):
        assert re.search(cause, output), output
        assert "Traceback" not in output


@pytest.mark.parametrize(("taken", "cause"), [("-time", "time"), ("-@scripting", "evalsha")])
def test_a_denied_command_is_named(server, tmp_path, taken, cause):
    with as_user(server, tmp_path, f"{ACL_LINE} {taken}") as fleet:
        assert_everything_names(fleet, f"(?i)denies this user .*(command {cause}|'{cause}')")


@pytest.mark.parametrize("command", ["rpush", "zadd", "hset"])
def test_a_script_that_is_stopped_half_way_is_not_taken_for_a_lost_reply(server, tmp_path, command):
    with as_user(server, tmp_path, ACL_LINE) as fleet:
        tasks = fleet.setup(backend=False)
        tasks.echo.delay()
        redis.Redis(port=server.port).execute_command("ACL", "SETUSER", "celery", f"-{command}")
        for send in (tasks.work.s("acme"), group([tasks.work.s("other")])):
            with pytest.raises(OperationalError, match="denies this user"):
                send.delay()


def test_a_server_without_the_commands_of_6_2_is_named(tmp_path):
    with (
        local_server(["--rename-command", "LMOVE", ""], program=PROGRAM) as server,
        Fleet(server.url, tmp_path) as fleet,
    ):
        assert_everything_names(fleet, r"needs Redis 6\.2 or later.*is Redis \d")
