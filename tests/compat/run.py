"""Runs Celery's own integration tests on a stock broker and over fairqueue, and compares them.

They come from the source distribution of the installed Celery. With `--broker rabbitmq`, Redis is
only the store and the result backend. Further arguments go to pytest.
"""

import argparse
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import celery
import redis

from examples.rabbitmq import servers
from fairqueue._broker.local import local_server

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache"
# The tests that must differ are those that this page lists.
DOCUMENTED = HERE.parents[1] / "docs" / "reference" / "compatibility.md"
SUITES = [f"t/integration/test_{name}.py" for name in ("tasks", "canvas", "inspect")]


def fetch_source():
    archive = CACHE / f"celery-{celery.__version__}.tar.gz"
    if not archive.exists():
        download = ["pip", "download", "-q", "--no-deps", "--no-binary", "celery", "-d", CACHE]
        subprocess.run(
            [sys.executable, "-m", *download, f"celery=={celery.__version__}"], check=True
        )
    return archive


def run_suite(archive, side, rabbitmq, arguments):
    """Each test's outcome: passed, failed or skipped. Each side has its own vhost."""
    with tempfile.TemporaryDirectory() as folder, local_server() as server:
        if server.is_embedded:
            sys.exit("The comparison needs redis-server on the PATH")
        with tarfile.open(archive) as source:
            tests = [member for member in source if re.match(r"[^/]+/(t/|pyproject)", member.name)]
            source.extractall(folder, tests, filter="data")
        (root,) = Path(folder).iterdir()
        if side == "fairqueue":
            shutil.copy(HERE / "attach.py", root / "conftest.py")
        env = {"TEST_BROKER": server.url, "TEST_BACKEND": server.url, "C_FORCE_ROOT": "1"}
        env |= {"REDIS_HOST": "127.0.0.1", "REDIS_PORT": str(server.port)}
        if rabbitmq:
            env |= {"TEST_BROKER": rabbitmq + side, "TEST_STORE": server.url}
        options = [
            "-p",
            "celery.contrib.pytest",
            "--force-reruns=1",
            "--junitxml=results.xml",
            "-v",
        ]
        command = [sys.executable, "-m", "pytest", *options, *SUITES, *arguments]
        with open(CACHE / f"compat-{side}.log", "w") as log:
            subprocess.run(command, cwd=root, env=os.environ | env, stdout=log, stderr=log)
        if side == "fairqueue" and not redis.Redis.from_url(server.url).exists("{fq}:2:q:celery"):
            sys.exit("fairqueue was not attached, so there is nothing to compare")
        outcomes = {}
        for case in ElementTree.parse(root / "results.xml").iter("testcase"):
            marks = {child.tag for child in case}
            name = f"{case.get('classname').rpartition('.')[2]}::{case.get('name')}"
            passed = "skipped" if "skipped" in marks else "passed"
            outcomes[name] = "failed" if marks & {"failure", "error"} else passed
        return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--broker", choices=["redis", "rabbitmq"], default="redis")
    options, arguments = parser.parse_known_args()
    sides, has_rabbitmq = ["stock", "fairqueue"], options.broker == "rabbitmq"
    if has_rabbitmq and not servers.RABBITMQ:
        sys.exit("--broker rabbitmq needs rabbitmq-server on the PATH")
    CACHE.mkdir(exist_ok=True)
    archive = fetch_source()
    broker = servers.rabbitmq(sides) if has_rabbitmq else contextlib.nullcontext()
    with broker as rabbitmq, ThreadPoolExecutor() as pool:
        stock, fair = pool.map(lambda side: run_suite(archive, side, rabbitmq, arguments), sides)
    name = "RabbitMQ" if has_rabbitmq else "Redis"
    for side, outcomes in ((f"stock {name}", stock), ("fairqueue", fair)):
        counts = [list(outcomes.values()).count(kind) for kind in ("passed", "failed", "skipped")]
        print(
            "Celery {} on {}: {} passed, {} failed, {} skipped".format(
                celery.__version__, side, *counts
            )
        )
    documented, undocumented = DOCUMENTED.read_text(), 0
    for name, outcome in stock.items():
        if fair.get(name) != outcome:
            is_new = outcome == "passed" and f"`{name.partition('[')[0]}`" not in documented
            undocumented += is_new
            print(f"  {name}: {outcome} on stock, {fair.get(name)} on fairqueue{' (NEW)' * is_new}")
    print(f"{undocumented} undocumented differences. The logs are in {CACHE.name}/")
    return 1 if undocumented or "passed" not in stock.values() else 0


if __name__ == "__main__":
    sys.exit(main())
