"""Each controller against a local server that slows past its capacity, which halves and returns."""

import argparse
import http.client
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import matplotlib.pyplot as plt
from celery import Celery

from benchmarks.rig import real_server
from fairqueue import FairQueue

NORMAL_S, CAPACITIES, CALLERS = 0.1, (8, 4, 8), 70
CONTROLLERS = {"aimd": {"slow": 2 * NORMAL_S}, "vegas": {}, "gradient2": {}}


class Upstream(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.capacity, self.calls = CAPACITIES[0], set()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.calls.add(self)
        time.sleep(NORMAL_S * max(1, len(self.server.calls) / self.server.capacity))
        self.server.calls.discard(self)
        self.send_response_only(204)
        self.end_headers()


def follow(server, controller, phase_s):
    """(seconds, limit), five times a second, while more callers than `max_limit` keep calling."""
    resource = {"adaptive": controller, "limit": 32, "max_limit": 64, **CONTROLLERS[controller]}
    fq = FairQueue(Celery(broker=server.url), {"resources": {controller: resource}})
    upstream, is_over, limits = Upstream(), threading.Event(), []
    threading.Thread(target=upstream.serve_forever, daemon=True).start()

    def call():
        connection = http.client.HTTPConnection(*upstream.server_address)
        while not is_over.is_set():
            with fq.slot(controller):
                if not is_over.is_set():
                    connection.request("GET", "/")
                    connection.getresponse().read()

    with ThreadPoolExecutor(CALLERS) as pool:
        callers, began = [pool.submit(call) for _ in range(CALLERS)], time.monotonic()
        try:
            while (at := time.monotonic() - began) < phase_s * len(CAPACITIES):
                upstream.capacity = CAPACITIES[int(at // phase_s)]
                limits.append((at, fq.stats().resources[controller].limit))
                time.sleep(0.2)
        finally:
            is_over.set()
        for caller in callers:
            caller.result()
    upstream.shutdown()
    return limits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="for each capacity")
    parser.add_argument("--plot", default="docs/images/adaptive.png")
    options = parser.parse_args()
    phase_s = options.seconds
    figure, axes = plt.subplots(figsize=(10, 3.6), layout="constrained")
    with real_server() as server:
        print(f"\nThe median limit in the second half of each phase, at capacities {CAPACITIES}")
        for controller in CONTROLLERS:
            limits = follow(server, controller, phase_s)
            axes.step(*zip(*limits, strict=True), where="post", label=controller)
            settled = [
                statistics.median(limit for at, limit in limits if 0.5 <= at / phase_s - phase < 1)
                for phase in range(len(CAPACITIES))
            ]
            print(f"  {controller:<10}", *(f"{limit:5.1f}" for limit in settled), flush=True)
    edges = [phase * phase_s for phase in range(len(CAPACITIES) + 1)]
    axes.stairs(CAPACITIES, edges, baseline=None, color="black", linestyle="--", label="capacity")
    axes.set(title="The fleet-wide limit", xlabel="seconds", ylabel="calls at once", ylim=(0, None))
    axes.legend(ncols=4)
    figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
