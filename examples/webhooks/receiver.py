"""Stands in for a customer's host. It counts the calls that it has at once."""

import json
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Receiver(ThreadingHTTPServer):
    """Serves for a `with`. `first_answers` maps (path, event id) to the status of its first try."""

    def __init__(self, first_answers=()):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.first_answers, self.received = dict(first_answers), defaultdict(list)
        self.lock, self.at_once, self.most_at_once = threading.Lock(), 0, 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def count(self, change):
        with self.lock:
            self.at_once += change
            self.most_at_once = max(self.most_at_once, self.at_once)

    def answer(self, call, event):
        time.sleep(0.1)
        status = self.first_answers.pop((call.path, event["id"]), 204)
        if status == 204:
            self.received[call.path].append(event["id"])
        return status


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.count(+1)
        status = self.server.answer(self, event)
        self.server.count(-1)
        self.send_response_only(status)
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
