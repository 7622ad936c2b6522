"""Throwaway servers on loopback, each with a folder and ports of its own."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

# Debian's program on the PATH is a wrapper that runs the system's own server.
RABBITMQ = shutil.which("/usr/lib/rabbitmq/bin/rabbitmq-server") or shutil.which("rabbitmq-server")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in taken]


@contextlib.contextmanager
def serving(command, port, folder, env=None):
    """Runs the command, from when it listens on the port. It then stops all that it started."""
    log = Path(folder, f"{port}.log")
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=env, cwd=folder, stdout=output, stderr=output, start_new_session=True
        )
    try:
        gives_up_at = time.monotonic() + 100
        while True:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            if process.poll() is not None or time.monotonic() > gives_up_at:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.05)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def redis():
    """Gives its URL."""
    (port,) = free_ports(1)
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with tempfile.TemporaryDirectory() as folder, serving(command, port, folder):
        yield f"redis://127.0.0.1:{port}/0"


def _configure(folder, port, vhosts):
    rights = {"user": "guest", "configure": ".*", "write": ".*", "read": ".*"}
    definitions = {
        "users": [{"name": "guest", "password": "guest", "tags": ""}],
        "vhosts": [{"name": name} for name in vhosts],
        "permissions": [{"vhost": name, **rights} for name in vhosts],
    }
    (folder / "definitions.json").write_text(json.dumps(definitions))
    (folder / "plugins").write_text("[].")
    (folder / "rabbitmq.conf").write_text(
        f"listeners.tcp.1 = 127.0.0.1:{port}\nload_definitions = {folder}/definitions.json\n"
    )


@contextlib.contextmanager
def rabbitmq(vhosts=("example",)):
    """Gives its URL, to which a vhost's name is to be added."""
    port, epmd_port, node_port = free_ports(3)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        _configure(Path(folder), port, vhosts)
        env = {
            "PATH": os.pathsep.join([os.environ["PATH"], str(Path(RABBITMQ).parent)]),
            "HOME": folder,
            "LANG": "C.UTF-8",
            # Erlang's name server would listen on every address, and outlive RabbitMQ.
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(epmd_port),
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": f"rabbit{port}@localhost",
            "RABBITMQ_DIST_PORT": str(node_port),
            "RABBITMQ_CONF_ENV_FILE": f"{folder}/none",
            "RABBITMQ_CONFIG_FILE": f"{folder}/rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{folder}/plugins",
            "RABBITMQ_MNESIA_BASE": f"{folder}/data",
            "RABBITMQ_LOG_BASE": f"{folder}/logs",
        }
        with serving(["epmd"], epmd_port, folder, env), serving([RABBITMQ], port, folder, env):
            yield f"amqp://guest:guest@127.0.0.1:{port}/"
