"""Runs the service: a private broker, its workers, and the load."""

from __future__ import annotations

import contextlib
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from fairqueue import Refused
from fairqueue._broker.local import LocalServer, local_server
from fairqueue._demo.live.app import build
from fairqueue._demo.live.load import Load
from fairqueue._demo.processes import USERS_SETTINGS, DemoError, Processes, wait

_APP = "fairqueue._demo.live.worker"
# For each queue, its worker's pool and slots.
WORKERS = {"documents": ("prefork", 8), "webhooks": ("threads", 8)}


class Service:
    def __init__(self, server: LocalServer, processes: Processes) -> None:
        self._server, self._processes = server, processes
        self.fq, self.is_embedded = build(server.url), server.is_embedded

    def start_workers(self) -> None:
        for queue, (pool, slots) in WORKERS.items():
            options = ("-Q", queue, "-P", pool, "-c", str(slots), "-n", f"{queue}@demo")
            self._processes.start_worker(f"{queue} worker", _APP, *options)

        def are_live() -> bool:
            return len(self.fq.stats().workers) == len(WORKERS)

        wait([self._processes], are_live, "its workers to start")

    def _queued(self, tenant: str) -> int:
        figures = self.fq.stats().queues["documents"].tenants.get(tenant)
        return figures.queued if figures else 0

    def send_load(self) -> None:
        """Until it is interrupted."""
        load, began_at = Load(random.Random(), self._queued), time.monotonic()
        while (status := self._server.process.poll()) is None:
            self._processes.check()
            for call in load.due(time.monotonic() - began_at):
                options = {"tenant": call.tenant, "member": call.member}
                task = self.fq._app.tasks[call.task]
                with contextlib.suppress(Refused):  # The console counts these.
                    task.apply_async(kwargs=call.kwargs, countdown=call.countdown, **options)
            time.sleep(0.2)
        raise DemoError(f"The demo's broker ended early, with status {status}.")


@contextlib.contextmanager
def _without_users_settings() -> Iterator[None]:
    hidden = {
        key: os.environ.pop(key) for key in list(os.environ) if key.startswith(USERS_SETTINGS)
    }
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextlib.contextmanager
def running_service(program: str | None) -> Iterator[Service]:
    """Nothing of it outlives the block."""
    with _without_users_settings(), contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fairqueue-demo-")))
        server = stack.enter_context(local_server(program=program))
        # Killed workers leave their temporary files, so those go where they are removed.
        env = {"FAIRQUEUE_DEMO_BROKER": server.url, "TMPDIR": str(folder)}
        yield Service(server, Processes(folder, stack, **env))
