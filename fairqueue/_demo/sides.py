"""Runs the load on both sides at once, each with a broker, a worker and a producer of its own."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fairqueue._broker.local import local_server
from fairqueue._demo.load import SLOTS, TOTAL
from fairqueue._demo.processes import Processes, wait

_APP = "fairqueue._demo.tasks"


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
        self._folder = folder / name
        self._folder.mkdir()
        env = {"FAIRQUEUE_DEMO_BROKER": server.url, "FAIRQUEUE_DEMO_SIDE": name}
        self.processes = Processes(self._folder, stack, **env)

    def is_ready(self) -> bool:
        return (self._folder / "ready").exists()

    def records(self) -> list[Record]:
        path = self._folder / "records"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [Record(tenant, *map(float, times)) for tenant, *times in map(str.split, lines)]


@contextlib.contextmanager
def two_sides(program: str | None) -> Iterator[tuple[Side, Side]]:
    """Stock Celery's side and fairqueue's. Nothing of them outlives the block."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fairqueue-demo-")))
        yield Side("stock", folder, stack, program), Side("fair", folder, stack, program)


def run_load(sides: tuple[Side, ...], on_progress: Callable[[list[int]], None]) -> None:
    def has_run() -> bool:
        counts = [len(side.records()) for side in sides]
        on_progress(counts)
        return min(counts) >= TOTAL

    everyone = [side.processes for side in sides]
    for processes in everyone:
        processes.start_worker("worker", _APP, "-c", str(SLOTS))
    wait(everyone, lambda: all(side.is_ready() for side in sides), "its workers to start")
    for processes in everyone:
        processes.start_program("producer", _APP)
    wait(everyone, has_run, "its tasks to run")
