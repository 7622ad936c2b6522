"""The examples that start a Cluster and workers of their own."""

import os
import re
import shutil
import sys

import pytest

from tests.support.fleet import ROOT, Process

pytestmark = [
    pytest.mark.real_redis,
    pytest.mark.skipif(not shutil.which("redis-cli"), reason="the examples need redis-cli"),
]


def run(name, tmp_path):
    folder = shutil.copytree(ROOT / "examples" / name, tmp_path / name)
    env = {key: value for key, value in os.environ.items() if not key.startswith("CELERY_")}
    env |= {"PYTHONPATH": str(ROOT), "C_FORCE_ROOT": "1"}
    example = Process([sys.executable, "run.py"], env, folder / "run.log")
    try:
        assert example.popen.wait(100) == 0, example.log
    finally:
        example.kill()
    return example


def test_cluster(tmp_path):
    log = run("cluster", tmp_path).log
    shares = list(map(int, re.findall(r"had (\d+)% of the worker time", log)))
    assert shares == pytest.approx([14, 29, 57], abs=3), log
    assert "A quiet tenant's task was done" in log and "16 shards" in log


def test_move(tmp_path):
    example = run("move", tmp_path)
    found = re.findall(r"\d+ old, (\d+) new; once and in order: True", example.log)
    assert len(found) == 3, example.log
    assert all(map(int, found))
    assert "Nothing is left in redis://127.0.0.1" in example.log
    assert re.search(r"100 of 1,?000", example.log), example.log
