"""Runs the load on both sides at once, each with a broker, a worker and a producer of its own."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fairqueue._broker.local import local_server
from fairqueue._demo.load import SLOTS, TOTAL

_APP = "fairqueue._demo.tasks"
_PATIENCE_S = 90


class DemoError(RuntimeError):
    pass


class Record(NamedTuple):
    """What one task wrote down about itself."""

    tenant: str
    sent_at: float
    started_at: float
    ended_at: float


class Side:
    def __init__(self, name: str, folder: Path, stack: contextlib.ExitStack, program: str | None):
        server = stack.enter_context(local_server(program=program))
        self.is_embedded = server.is_embedded
        self._folder, self._stack = folder / name, stack
        self._folder.mkdir()
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        # CELERY_BROKER_URL and its like would win over the app, and send the load to the user's
        # own broker. Django's settings would be loaded by any worker.
        theirs = ("CELERY_", "DJANGO_")
        self._env = {key: text for key, text in os.environ.items() if not key.startswith(theirs)}
        self._env.update(FAIRQUEUE_DEMO_BROKER=server.url, FAIRQUEUE_DEMO_SIDE=name)

    def start_worker(self) -> None:
        alone = ("--without-mingle", "--without-gossip")
        self._start("worker", "celery", "-A", _APP, "worker", "-c", str(SLOTS), *alone)

    def start_producer(self) -> None:
        self._start("producer", _APP)

    def is_ready(self) -> bool:
        return (self._folder / "ready").exists()

    def records(self) -> list[Record]:
        path = self._folder / "records"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [Record(tenant, *map(float, times)) for tenant, *times in map(str.split, lines)]

    def check(self) -> None:
        for role, process in self._processes.items():
            status = process.poll()
            if status is not None and (status or role == "worker"):
                log = (self._folder / f"{role}.log").read_text(errors="replace")[-2000:]
                raise DemoError(f"The demo's {role} ended early, with status {status}:\n{log}")

    def _start(self, role: str, *module: str) -> None:
        with open(self._folder / f"{role}.log", "wb") as log:
            process = self._processes[role] = subprocess.Popen(
                [sys.executable, "-m", *module],
                cwd=self._folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._stack.callback(_kill_with_children, process)


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextlib.contextmanager
def two_sides(program: str | None) -> Iterator[tuple[Side, Side]]:
    """Stock Celery's side and fairqueue's. Nothing of them outlives the block."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fairqueue-demo-")))
        yield Side("stock", folder, stack, program), Side("fair", folder, stack, program)


def _wait(sides: tuple[Side, ...], is_over: Callable[[], bool], what: str) -> None:
    gives_up_at = time.monotonic() + _PATIENCE_S
    while not is_over():
        for side in sides:
            side.check()
        if time.monotonic() > gives_up_at:
            raise DemoError(f"The demo waited {_PATIENCE_S} s for {what}, and gave up.")
        time.sleep(0.1)


def run_load(sides: tuple[Side, ...], on_progress: Callable[[list[int]], None]) -> None:
    def has_run() -> bool:
        counts = [len(side.records()) for side in sides]
        on_progress(counts)
        return min(counts) >= TOTAL

    for side in sides:
        side.start_worker()
    _wait(sides, lambda: all(side.is_ready() for side in sides), "its workers to start")
    for side in sides:
        side.start_producer()
    _wait(sides, has_run, "its tasks to run")
