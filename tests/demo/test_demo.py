import os
import re
import signal
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest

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

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, children)))
    assert list(tmp_path.glob("tmp/fairqueue*")) == []


def test_shares_cover_only_the_time_in_which_all_had_work():
    runs = [("noisy", 0, 0, 2), ("pro", 0, 1, 4), ("pro", 0, 5, 6), ("noisy", 0, 9, 10)]
    figures = measure([Record(*run) for run in [*runs, ("quiet", 1, 4, 5)]])
    assert figures == {"noisy": (4.5, 9, 0.2), "pro": (3, 5, 0.6), "quiet": (3, 3, 0.2)}
