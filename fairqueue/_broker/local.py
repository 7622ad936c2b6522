"""Throwaway brokers, for the demo, the simulator and tests: never the user's own."""

from __future__ import annotations

import contextlib
import importlib.util
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

_SERVE_EMBEDDED = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
    "import socket, sys, fakeredis\n"
    "class Server(fakeredis.TcpFakeServer):\n"
    "    request_queue_size = 128\n"
    "    def get_request(self):\n"
    "        connection, address = super().get_request()\n"
    "        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)\n"
    "        return connection, address\n"
    "Server(('127.0.0.1', int(sys.argv[1]))).serve_forever()"
)


class NoLocalServerError(RuntimeError):
    pass


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def require_embedded() -> None:
    if not all(importlib.util.find_spec(name) for name in ("fakeredis", "lupa")):
        raise NoLocalServerError(
            "This needs redis-server on the PATH, or the embedded broker that the `demo` extra "
            "brings: pip install 'fakeredis[lua]'"
        )


class LocalServer:
    """A server process on loopback: `program` if there is one, and else fakeredis."""

    def __init__(
        self, program: str | None, directory: str, options: Sequence[str] = (), port: int = 0
    ) -> None:
        self.port, self._directory = port or free_port(), directory
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.is_embedded = program is None
        if program:
            where = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", directory]
            self._command = [program, *where, "--save", "", *options]
        else:
            require_embedded()
            self._command = [sys.executable, "-c", _SERVE_EMBEDDED, str(self.port)]
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            self._command, stdout=subprocess.DEVNULL, cwd=self._directory
        )
        try:
            self._wait_until_listening()
        except BaseException:
            self.kill()
            raise

    def _wait_until_listening(self) -> None:
        gives_up_at = time.monotonic() + 30
        while self.process.poll() is None and time.monotonic() < gives_up_at:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.005)
        raise NoLocalServerError(f"{self._command[0]} did not start on port {self.port}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def local_server(
    options: Sequence[str] = (), *, program: str | None = "redis-server"
) -> Iterator[LocalServer]:
    """`program` if it is on the PATH, and else the embedded broker."""
    with tempfile.TemporaryDirectory(prefix="fairqueue-") as directory:
        server = LocalServer(program and shutil.which(program), directory, options)
        try:
            yield server
        finally:
            server.kill()
