"""Stands in for a search engine. It keeps a list of what it was asked to index."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Search(ThreadingHTTPServer):
    """Serves for a `with`."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", port), Handler)
        self.indexed = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.indexed.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response_only(204)
        self.end_headers()
