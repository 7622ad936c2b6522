"""A Redis and a Cluster on loopback, which last as long as an `ExitStack`."""

import contextlib
import random
import socket
import subprocess
import tempfile
import time

import redis


def wait_for(condition):
    gives_up_at = time.monotonic() + 60
    while time.monotonic() < gives_up_at:
        with contextlib.suppress(redis.ConnectionError):
            if condition():
                return
        time.sleep(0.05)
    raise TimeoutError("the example waited for a minute")


def start(stack, *command, **options):
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.terminate)
    return process


def _free_port():
    """A Cluster's node also listens 10,000 above its port."""
    while True:
        port = random.randrange(12_000, 22_000)
        with contextlib.suppress(OSError), socket.socket() as own, socket.socket() as bus:
            own.bind(("127.0.0.1", port))
            bus.bind(("127.0.0.1", port + 10_000))
            return port


def _start_server(stack, *options):
    port, folder = _free_port(), stack.enter_context(tempfile.TemporaryDirectory())
    place = "--bind", "127.0.0.1", "--port", str(port), "--dir", folder
    start(stack, "redis-server", *place, "--save", "", *options, stdout=subprocess.DEVNULL)
    wait_for(redis.Redis("127.0.0.1", port).ping)
    return f"127.0.0.1:{port}"


def start_redis(stack):
    return f"redis://{_start_server(stack)}/0"


def start_cluster(stack):
    nodes = [_start_server(stack, "--cluster-enabled", "yes") for _ in range(3)]
    create = "redis-cli", "--cluster", "create", *nodes, "--cluster-yes"
    subprocess.run(create, check=True, stdout=subprocess.DEVNULL)
    clients = [redis.Redis.from_url(f"redis://{node}") for node in nodes]
    wait_for(lambda: all(one.cluster("INFO")["cluster_state"] == "ok" for one in clients))
    return f"redis+cluster://{nodes[0]}"
