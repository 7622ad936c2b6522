"""A loopback proxy that loses or delays what passes through it, or goes silent."""

import contextlib
import selectors
import socket
import threading
import time


class Proxy:
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"
        self._to = self._containing = None
        self.losses_left = 0
        # Called as a reply is lost, before the client learns of it.
        self.on_loss = lambda: None
        # Called with each piece of a request, before it is delayed or passed on.
        self.on_request = lambda data: None
        # Connections that are numbered below this get no more replies.
        self._accepted = self._silent_below = 0
        self.unanswered = 0
        # Each is the bytes that a request must hold, seconds, and whether its reply is what waits.
        self.delays = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self._listener.close()

    def lose_replies(self, times, *, to=None, containing=None):
        """Loses replies to requests that hold the bytes `to`, or that hold `containing`."""
        self._to, self._containing, self.losses_left = to, containing, times

    def delay_next(self, holding, seconds, *, reply=False):
        """A delayed request still reaches Redis, even if its client has given up by then."""
        self.delays.append((holding, seconds, reply))

    def _delay(self, request, is_reply):
        for delay in self.delays:
            if delay[0] in request and delay[2] == is_reply:
                with contextlib.suppress(ValueError):  # Another connection has taken it.
                    self.delays.remove(delay)
                    time.sleep(delay[1])
                return

    def silence_open_connections(self):
        """As a firewall does when it forgets them. New connections work."""
        self._silent_below = self._accepted

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                number, self._accepted = self._accepted, self._accepted + 1
                threading.Thread(target=self._relay, args=(client, number), daemon=True).start()

    def _is_lost(self, request, reply):
        matches = (
            self._to in request if self._to else self._containing and self._containing in reply
        )
        if matches and self.losses_left and not reply.startswith(b"-"):
            self.losses_left -= 1
            self.on_loss()
            return True
        return False

    def _relay(self, client, number):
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
                if number < self._silent_below:
                    self.unanswered += 1
                elif source is client:
                    request += data
                    self.on_request(data)
                    self._delay(request, False)
                    server.sendall(data)
                elif self._is_lost(request, data):
                    return
                else:
                    self._delay(request, True)
                    request = b""
                    client.sendall(data)
