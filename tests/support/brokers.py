"""Brokers other than the store, on loopback. A test that lacks one skips, except in CI."""

import contextlib
import fcntl
import importlib.util
import os
import sys
import tempfile
import uuid

import pytest

from examples.rabbitmq import servers

_VHOSTS = [f"v{number}" for number in range(16)]


def require(is_there, what):
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@contextlib.contextmanager
def _locked(path, how):
    with open(path, "a") as file:
        fcntl.flock(file, how)
        yield


class SharedRabbitMQ:
    """One server for all of a run's processes. The one that started it stops it, once idle."""

    def __init__(self, folder):
        self._folder, self._own = folder, contextlib.ExitStack()
        self._url, self._is_own = folder / "rabbitmq.url", False

    @contextlib.contextmanager
    def vhost(self):
        with _locked(self._folder / "rabbitmq.users", fcntl.LOCK_SH):
            with _locked(self._folder / "rabbitmq.start", fcntl.LOCK_EX):
                if not self._url.exists():
                    url = self._own.enter_context(servers.rabbitmq(_VHOSTS))
                    self._url.write_text(" ".join(url + name for name in _VHOSTS))
                    self._is_own = True
                first, *unused = self._url.read_text().split()
                self._url.write_text(" ".join(unused))
            yield first

    def close(self):
        if self._is_own:
            with self._own, _locked(self._folder / "rabbitmq.users", fcntl.LOCK_EX):
                self._url.unlink()


@pytest.fixture(scope="session")
def shared_rabbitmq(tmp_path_factory):
    require(servers.RABBITMQ, "rabbitmq-server")
    folder = tmp_path_factory.getbasetemp()
    is_one_of_many = "PYTEST_XDIST_WORKER" in os.environ
    with contextlib.closing(SharedRabbitMQ(folder.parent if is_one_of_many else folder)) as shared:
        yield shared


@pytest.fixture
def rabbitmq(shared_rabbitmq):
    """The URL of an empty vhost."""
    with shared_rabbitmq.vhost() as url:
        yield url


@pytest.fixture
def sqs(monkeypatch):
    """The settings of an app whose broker is moto's SQS."""
    require(all(map(importlib.util.find_spec, ("moto", "boto3"))), "moto and kombu[sqs]")
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(name, value)
    (port,) = servers.free_ports(1)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    options = {"region": "us-east-1", "is_secure": False, "queue_name_prefix": uuid.uuid4().hex}
    with tempfile.TemporaryDirectory() as folder, servers.serving(command, port, folder):
        yield {"broker": f"sqs://dummy:dummy@127.0.0.1:{port}", "broker_transport_options": options}
