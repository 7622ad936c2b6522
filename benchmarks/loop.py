"""The longest stall of a FastAPI app's event loop, on uvicorn, while its views publish.

A coroutine asks to wake every millisecond, and a stall is how late it woke. The idle figure is the
machine's own noise. The target for `adelay` is under 20 ms. Python's garbage collector stops every
thread, so the figures are given with its pauses and without.
"""

import asyncio
import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request

from celery import Celery
from fastapi import FastAPI

from fairqueue import FairQueue
from fairqueue._broker.local import free_port
from fairqueue.web import ASGIMiddleware

ROUNDS = 3
WAIT_S = 0.5
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def make_api():
    url = os.environ["REDIS_URL"]
    fq = FairQueue(Celery(broker=url, backend=url), {"tenants": {"full": {"max_queued": 0}}})
    # The longest, with collections and without.
    stalls_s = [0.0, 0.0]
    # When collections start and stop, in turn.
    edges = []

    @fq.task(tenant_from="account")
    def export(account): ...

    async def watch():
        while True:
            began = time.perf_counter()
            del edges[: len(edges) // 2 * 2]
            await asyncio.sleep(0.001)
            now = time.perf_counter()
            late_s = now - began - 0.001
            # The loop may run before another thread has noted the end of its collection.
            spans = zip(edges[::2], [*edges[1::2], now], strict=False)
            collecting_s = sum(stop - max(start, began) for start, stop in spans)
            stalls_s[:] = max(stalls_s[0], late_s), max(stalls_s[1], late_s - collecting_s)

    @contextlib.asynccontextmanager
    async def lifespan(_):
        # A full collection of the imported modules stalls any app, whatever it calls.
        gc.freeze()
        gc.callbacks.append(lambda *_: edges.append(time.perf_counter()))
        watcher = asyncio.create_task(watch())
        yield
        watcher.cancel()

    api = FastAPI(lifespan=lifespan)
    api.add_middleware(ASGIMiddleware)

    @api.get("/adelay")
    async def awaited(account: str, block: float = 0):
        if block:
            return (await export.aapply_async((account,), block=block)).id
        return (await export.adelay(account)).id

    @api.get("/delay")
    async def plain(account: str, block: float = 0):
        return (export.apply_async((account,), block=block) if block else export.delay(account)).id

    @api.get("/stall")
    async def stall():
        await asyncio.sleep(0.005)
        longest_ms, stalls_s[:] = [one * 1000 for one in stalls_s], (0.0, 0.0)
        return longest_ms

    return api


class Site:
    def __init__(self, server):
        self.server, self.port = server, free_port()
        command = [sys.executable, "-m", "uvicorn", "--factory", "benchmarks.loop:make_api"]
        command += ["--port", str(self.port), "--log-level", "error"]
        self.process = subprocess.Popen(command, env=os.environ | {"REDIS_URL": server.url})

    def stall_ms(self):
        """The longest since it was last asked."""
        return json.load(_DIRECT.open(f"http://127.0.0.1:{self.port}/stall"))

    def is_up(self):
        with contextlib.suppress(OSError):
            return self.stall_ms() is not None

    async def get(self, path, expected):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(f"GET /{path} HTTP/1.0\r\n\r\n".encode())
        reply = await reader.read()
        writer.close()
        assert int(reply.split()[1]) == expected, reply

    def measure(self, load, call):
        self.stall_ms()
        asyncio.run(load(self, call))
        return self.stall_ms()


async def idle(site, call):
    await asyncio.sleep(WAIT_S)


async def first(site, call):
    await site.get(f"{call}?account=acme", 200)


async def plain(site, call):
    async def client():
        for _ in range(50):
            await first(site, call)

    await asyncio.gather(*(client() for _ in range(4)))


async def blocked(site, call, block_s=WAIT_S):
    await site.get(f"{call}?account=full&block={block_s}", 429)


async def crowd(site, call):
    """They arrive over a second, so that the stall is not uvicorn's own for 200 requests."""
    waiting = []
    for _ in range(200):
        waiting.append(asyncio.create_task(blocked(site, call, 2)))
        await asyncio.sleep(0.005)
    await plain(site, call)
    await asyncio.gather(*waiting)


async def frozen(site, call):
    site.server.process.send_signal(signal.SIGSTOP)
    try:
        calls = []
        for _ in range(50):
            calls.append(asyncio.create_task(first(site, call)))
            await asyncio.sleep(WAIT_S / 50)
    finally:
        site.server.process.send_signal(signal.SIGCONT)
    await asyncio.gather(*calls)


LOADS = {
    "idle": idle,
    "the first call": first,
    "200 calls from 4 clients": plain,
    f"block={WAIT_S}, refused": blocked,
    f"50 calls, Redis frozen {WAIT_S} s": frozen,
    "200 wait in block=, 200 pass": crowd,
}


def main():
    # The app's process imports this module, and must not get the rig's imports with it.
    from benchmarks.rig import real_server, spread, take_turns, wait_for

    def measure(call):
        site = Site(server)
        try:
            wait_for(site.is_up)
            # With `delay` the crowd would wait one after another, for 400 s.
            loads = [load for load in LOADS.values() if call == "adelay" or load is not crowd]
            return {load: site.measure(load, call) for load in loads}
        finally:
            site.process.kill()
            site.process.wait()

    with real_server() as server:
        results = take_turns(measure, ["adelay", "delay"], ROUNDS)
    for index, what in enumerate(["Longest stall of the loop", "The same, less collections"]):
        print(f"\n{what}, in ms: median (least to most) of {ROUNDS}\n  {'':<32}{'adelay':<28}delay")
        for title, load in LOADS.items():
            figures = ([one[load][index] for one in of if load in one] for of in results.values())
            print(f"  {title:<32}" + "".join(f"{spread(ms, 1):<28}" for ms in figures if ms))


if __name__ == "__main__":
    main()
