"""The example that moves a live system, which starts servers and workers of its own."""

import os
import re
import shutil
import sys

import pytest

from tests.support.fleet import ROOT, Process


@pytest.mark.real_redis
@pytest.mark.skipif(not shutil.which("redis-cli"), reason="the example needs redis-cli")
def test_move(tmp_path):
    folder = shutil.copytree(ROOT / "examples/move", tmp_path / "move")
    env = {key: value for key, value in os.environ.items() if not key.startswith("CELERY_")}
    env |= {"PYTHONPATH": str(ROOT), "C_FORCE_ROOT": "1"}
    example = Process([sys.executable, "run.py"], env, folder / "run.log")
    try:
        assert example.popen.wait(100) == 0, example.log
    finally:
        example.kill()
    found = re.findall(r"\d+ old, (\d+) new; once and in order: True", example.log)
    assert len(found) == 3, example.log
    assert all(map(int, found))
    assert "Nothing is left in redis://127.0.0.1" in example.log
    assert re.search(r"100 of 1,?000", example.log), example.log
