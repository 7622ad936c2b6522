"""The example that starts its own RabbitMQ."""

import os
import shutil
import subprocess
import sys

import pytest

from examples.rabbitmq import servers
from tests.support.brokers import require
from tests.support.fleet import ROOT


@pytest.mark.real_redis
def test_a_quiet_tenant_passes_a_flood_that_came_through_rabbitmq(tmp_path):
    require(servers.RABBITMQ and shutil.which("redis-server"), "rabbitmq-server and redis-server")
    folder = shutil.copytree(ROOT / "examples" / "rabbitmq", tmp_path / "example")
    env = {name: value for name, value in os.environ.items() if not name.startswith("CELERY_")}
    env |= {"PYTHONPATH": str(ROOT), "C_FORCE_ROOT": "1"}
    said = subprocess.check_output([sys.executable, "run.py"], cwd=folder, env=env, text=True)
    quiet, direct, waiting = said.splitlines()
    assert (quiet.split()[0], direct.split()[0]) == ("quiet.csv", "direct.csv")
    assert int(waiting.split()[0]) > 0
