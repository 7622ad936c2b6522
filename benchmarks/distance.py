"""A loopback proxy that puts a delay before Redis. Its arguments: port, milliseconds."""

import contextlib
import socket
import subprocess
import sys
import threading
import time


def _relay(source, target, delay_s):
    with contextlib.suppress(OSError), source, target:
        while data := source.recv(1 << 18):
            if delay_s:
                time.sleep(delay_s)
            target.sendall(data)


def _serve(port, delay_s):
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for source, target, delay in ((client, server, delay_s), (server, client, 0)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_relay, args=(source, target, delay), daemon=True).start()


@contextlib.contextmanager
def url_at(server, round_trip_ms):
    """A URL of the server at which each round trip takes this much longer."""
    if not round_trip_ms:
        yield server.url
        return
    command = [sys.executable, __file__, str(server.port), str(round_trip_ms)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as proxy:
        try:
            yield f"redis://127.0.0.1:{int(proxy.stdout.readline())}/0"
        finally:
            proxy.kill()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), float(sys.argv[2]) / 1000)
