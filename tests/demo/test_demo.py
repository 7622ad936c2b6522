import os
import re
import signal
import socket
import subprocess
import sys
from urllib.request import urlopen
from xml.etree import ElementTree

import psutil
import pytest
from click.testing import CliRunner

from fairqueue._cli.demo import demo as command
from fairqueue._demo.report import measure
from fairqueue._demo.sides import Record
from tests.support.servers import PROGRAM
from tests.support.waiting import wait_for


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*options, **env):
        (tmp_path / "tmp").mkdir()
        broker = [] if PROGRAM else ["--embedded"]
        started.append(
            subprocess.Popen(
                [sys.executable, "-m", "fairqueue", "demo", *broker, *options],
                cwd=tmp_path,
                env=os.environ | {"TMPDIR": str(tmp_path / "tmp"), "COLUMNS": "80", **env},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        )
        return started[0]

    yield start
    started[0].terminate()
    started[0].wait(30)


def is_gone(child):
    try:
        return child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_quiet_tenant_gains_and_the_users_broker_is_left_alone(start, fleet, tmp_path):
    demo = start("--svg", "demo.svg", CELERY_BROKER_URL=fleet.url)
    output = demo.communicate(timeout=110)[0]
    assert demo.returncode == 0, output
    assert re.match(r"Broker: (redis-server|an embedded fakeredis server)", output)
    stock_s, fair_s = re.search(r"went from (\S+) s to (\S+) s", output).groups()
    assert float(fair_s) < float(stock_s)
    assert fleet.redis.keys() == []
    picture = (tmp_path / "demo.svg").read_text()
    assert stock_s in "".join(ElementTree.fromstring(picture).itertext())
    assert re.findall(r"https?://[^\"]*", picture) == ["http://www.w3.org/2000/svg"]


def test_ctrl_c_leaves_nothing_behind(start, tmp_path):
    demo = start()
    wait_for(lambda: list(tmp_path.glob("tmp/*/fair/records")), 90)
    children = psutil.Process(demo.pid).children(recursive=True)
    os.killpg(demo.pid, signal.SIGINT)
    output = demo.communicate(timeout=30)[0]
    assert len(children) >= 12
    assert "Traceback" not in output
    wait_for(lambda: all(map(is_gone, children)))
    assert list(tmp_path.glob("tmp/fairqueue*")) == []


def test_the_console_shows_a_live_service_and_leaves_nothing_behind(start, fleet, tmp_path):
    browser, opened = tmp_path / "browser", tmp_path / "opened"
    browser.write_text(f'#!/bin/sh\necho "$1" > {opened}\n')
    browser.chmod(0o755)
    demo = start("--console", BROWSER=str(browser), CELERY_BROKER_URL=fleet.url)
    url = wait_for(lambda: opened.exists() and opened.read_text().strip(), 90)
    assert url.startswith("http://127.0.0.1:")

    def shows(page, *texts):
        with urlopen(url + page, timeout=30) as response:
            html = response.read().decode()
        return all(text in html for text in texts)

    wait_for(lambda: shows("dead", "task?id=", "Retry"), 60)
    wait_for(lambda: shows("tenant?id=brightloom", "bulk-import"), 60)
    wait_for(lambda: shows("resource?name=endpoint", "hooks.oddfellow-travel.example"), 60)
    wait_for(lambda: shows("tasks?state=scheduled", "task?id="), 60)
    wait_for(lambda: shows("tasks?name=webhooks.sync_order", "task?id="), 60)
    children = psutil.Process(demo.pid).children(recursive=True)
    os.killpg(demo.pid, signal.SIGINT)
    output = demo.communicate(timeout=30)[0]
    assert demo.returncode == 0, output
    assert url in output and "Traceback" not in output
    assert fleet.redis.keys() == []
    wait_for(lambda: all(map(is_gone, children)))
    assert list((tmp_path / "tmp").iterdir()) == []


def test_a_port_in_use_is_named(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        demo = start("--console", "--port", str(port))
        output = demo.communicate(timeout=60)[0]
    assert demo.returncode != 0
    assert f"Cannot listen on port {port}" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--port", "0"], "--port needs --console"),
        (["--console", "--svg", "demo.svg"], "--svg draws the comparison"),
        (["--console"], "pip install 'fairqueue[console]'"),
    ],
)
def test_wrong_options_and_a_missing_extra_are_explained(options, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "waitress", None)
    result = CliRunner().invoke(command, options)
    assert result.exit_code != 0
    assert message in result.output


def test_shares_cover_only_the_time_in_which_all_had_work():
    runs = [("noisy", 0, 0, 2), ("pro", 0, 1, 4), ("pro", 0, 5, 6), ("noisy", 0, 9, 10)]
    figures = measure([Record(*run) for run in [*runs, ("quiet", 1, 4, 5)]])
    assert figures == {"noisy": (4.5, 9, 0.2), "pro": (3, 5, 0.6), "quiet": (3, 3, 0.2)}
