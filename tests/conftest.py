"""Fixtures for every test. They use `redis-server` if it is on the PATH, and else fakeredis.

FAIRQUEUE_TEST_SERVER names another program, such as valkey-server, or "embedded".
With CI=true, a missing server is an error.
"""

import gc
import os

import pytest

from fairqueue._broker.local import local_server
from tests.support.clusters import cluster, shared_cluster  # noqa: F401
from tests.support.fleet import Fleet
from tests.support.servers import PROGRAM


def pytest_configure(config):
    wants_real = os.environ.get("FAIRQUEUE_TEST_SERVER") != "embedded"
    if not PROGRAM and wants_real and os.environ.get("CI"):
        raise pytest.UsageError("CI insists on a real server, and found none on the PATH")


def pytest_report_header(config):
    return f"broker: {PROGRAM or 'embedded (fakeredis)'}"


def pytest_collection_finish():
    """Each fleet ends with a full collection, which need not walk every imported module."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if not PROGRAM and item.get_closest_marker("real_redis"):
        pytest.skip("needs a real redis-server")


@pytest.fixture
def server():
    """An empty server of this test's own."""
    with local_server(program=PROGRAM) as started:
        yield started


@pytest.fixture
def fleet(server, tmp_path):
    """An app on `server`, and the worker processes that the test starts."""
    with Fleet(server.url, tmp_path) as made:
        yield made


@pytest.fixture(autouse=True)
def patient_limiters(request, monkeypatch):
    """On a busy machine a healthy Redis can miss the quarter second that limiters give it."""
    if "impatient_limiters" not in request.fixturenames:
        monkeypatch.setattr("fairqueue._app._LIMITER_TIMEOUT_S", 30)


@pytest.fixture
def impatient_limiters():
    """Keeps the limiters' own timeout, for a test that freezes Redis."""
