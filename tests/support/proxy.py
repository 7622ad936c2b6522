"""A loopback proxy that drops a connection in place of a reply that Redis has already given."""

import contextlib
import selectors
import socket
import threading


class Proxy:
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"
        self._to = self._containing = None
        self.losses_left = 0

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self._listener.close()

    def lose_replies(self, times, *, to=None, containing=None):
        """Loses replies to requests that hold the bytes `to`, or that hold `containing`."""
        self._to, self._containing, self.losses_left = to, containing, times

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _is_lost(self, request, reply):
        matches = (
            self._to in request if self._to else self._containing and self._containing in reply
        )
        if matches and self.losses_left and not reply.startswith(b"-"):
            self.losses_left -= 1
            return True
        return False

    def _relay(self, client):
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._port)) as server,
            selectors.DefaultSelector() as selector,
        ):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(end, selectors.EVENT_READ)
            request = b""
            while data := (source := selector.select()[0][0].fileobj).recv(65536):
                if source is client:
                    request += data
                    server.sendall(data)
                elif self._is_lost(request, data):
                    return
                else:
                    request = b""
                    client.sendall(data)
