"""Stands in for an LLM provider, with a limit on requests and one on tokens for each API key."""

import json
import random
import sys
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class SlidingWindow:
    """At most `limit` in any period."""

    def __init__(self, limit, period_s):
        self.limit, self.period_s, self.spent = limit, period_s, deque()

    def room(self, now):
        while self.spent and self.spent[0][0] <= now - self.period_s:
            self.spent.popleft()
        return self.limit - sum(amount for _, amount in self.spent)

    def spend(self, now, amount):
        self.spent.append((now, amount))


class TokenBucket:
    """Holds at most `limit`, and refills in a period."""

    def __init__(self, limit, period_s):
        self.limit, self.period_s, self.level, self.at = limit, period_s, limit, 0

    def room(self, now):
        return min(self.limit, self.level + (now - self.at) * self.limit / self.period_s)

    def spend(self, now, amount):
        self.level, self.at = self.room(now) - amount, now


class Call(NamedTuple):
    at: float
    secret: str
    user: str | None
    tokens: int
    is_served: bool


class Provider(ThreadingHTTPServer):
    """Serves for a `with`. `limits` maps each secret to its (requests, tokens) in a period."""

    request_queue_size = 128

    def __init__(self, limits, period_s, meter=TokenBucket, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.meters = {key: [meter(n, period_s) for n in pair] for key, pair in limits.items()}
        self.lock, self.calls = threading.Lock(), []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # A caller may hang up.
            super().handle_error(request, client_address)

    def admit(self, secret, user, tokens):
        with self.lock:
            now, charges = time.time(), list(zip(self.meters[secret], (1, tokens), strict=True))
            if fits := all(meter.room(now) >= amount for meter, amount in charges):
                for meter, amount in charges:
                    meter.spend(now, amount)
            self.calls.append(Call(now, secret, user, tokens, fits))
            return fits


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        secret = self.headers["Authorization"].removeprefix("Bearer ")
        tokens = len(asked["prompt"]) // 4 + asked.get("answer_tokens", random.randint(100, 300))
        if self.server.admit(secret, asked.get("user"), tokens):
            time.sleep(0.1)
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps({"text": "An answer.", "tokens": tokens}).encode())
        else:
            self.send_response_only(429)
            self.send_header("Retry-After", "1")
            self.end_headers()
