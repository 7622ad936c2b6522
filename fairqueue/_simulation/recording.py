"""Writes a trace of a live system. It only subscribes to what `life/trace.lua` publishes."""

from __future__ import annotations

import contextlib
import csv
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from fairqueue._broker.broker import Broker
from fairqueue._broker.names import unescape
from fairqueue._simulation.cells import write_id

COLUMNS = ("arrival_s", "tenant", "duration_s", "cost", "deadline_s", "queue", "task", "member")
_POLL_S = 0.1
# An idle worker checks for a recorder every 7.5 seconds.
_PATIENCE_S = 20.0


class _Heard(NamedTuple):
    queue: str
    tenant: str
    name: str
    due_ms: int
    deadline_ms: int
    cost: str
    # None for a task that expired.
    took_s: float | None
    member: str

    @classmethod
    def parse(cls, line: bytes) -> _Heard:
        # A worker of an earlier release sends no member.
        words = [*line.decode().split(" "), ""]
        queue, tenant, name, due, deadline, cost, took_us, member = words[:8]
        names = unescape(queue), unescape(tenant), unescape(name)
        took_s = None if took_us == "-" else int(took_us) / 1e6
        return cls(*names, int(due), int(deadline), cost, took_s, unescape(member))


class NoWorkerError(RuntimeError):
    pass


class Recorder:
    def __init__(self, broker: Broker) -> None:
        self.rows = self.estimated = self.left_out = 0
        self._broker = broker
        self._connection: Any = None
        self._writer: Any = None
        self._expired: list[_Heard] = []
        # By task name: how many ran, and their seconds.
        self._runs: dict[str, tuple[int, float]] = {}

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Subscribes, and waits until a worker has noticed and switched recording on."""
        born = self._wait_for("born").decode()
        self._connection = self._broker.client.new_connection()
        try:
            channel = self._broker.keys.trace(born)
            self._connection.send_command("SUBSCRIBE", channel)
            self._connection.read_response(push_request=True)
            self._wait_for("trace")
            yield
        finally:
            self._connection.disconnect()

    def write(
        self, output: TextIO, for_s: float, most: float, on_progress: Callable[[float], None]
    ) -> None:
        """`on_progress` gets the seconds so far. However this ends, the output is a whole trace."""
        self._writer = csv.writer(output, lineterminator="\n")
        self._writer.writerow(COLUMNS)
        began_at = time.monotonic()
        try:
            while (so_far_s := time.monotonic() - began_at) < for_s and self.rows < most:
                if self._connection.can_read(timeout=0):
                    self._hear(self._connection.read_response(push_request=True)[-1])
                else:
                    output.flush()
                    self._connection.can_read(timeout=_POLL_S)
                on_progress(so_far_s)
        finally:
            self._write_expired()

    def _wait_for(self, field: str) -> bytes:
        gives_up_at = time.monotonic() + _PATIENCE_S
        while not (value := self._broker.client.command("HGET", self._broker.keys.meta, field)):
            if time.monotonic() > gives_up_at:
                raise NoWorkerError(
                    f"No worker answered in {_PATIENCE_S:g} s. Start one for this app, and check "
                    "that its Redis user may run PUBSUB and PUBLISH."
                )
            time.sleep(_POLL_S)
        return bytes(value)

    def _hear(self, line: bytes) -> None:
        heard = _Heard.parse(line)
        if heard.took_s is None:
            self._expired.append(heard)
            return
        count, total_s = self._runs.get(heard.name, (0, 0))
        self._runs[heard.name] = count + 1, total_s + heard.took_s
        self._write(heard, heard.took_s)

    def _write_expired(self) -> None:
        """Expired tasks were load too. Each gets the mean run time of its name, or else of all."""
        overall = self.rows, sum(total_s for _, total_s in self._runs.values())
        for heard in self._expired if self._runs else ():
            count, total_s = self._runs.get(heard.name, overall)
            self._write(heard, total_s / count)
            self.estimated += 1
        self.left_out, self._expired = len(self._expired) - self.estimated, []

    def _write(self, heard: _Heard, took_s: float) -> None:
        deadline = f"{max(0, heard.deadline_ms - heard.due_ms) / 1000:.3f}"
        self._writer.writerow(
            (
                f"{heard.due_ms / 1000:.3f}",
                write_id(heard.tenant),
                f"{took_s:.6f}",
                heard.cost,
                deadline if heard.deadline_ms else "",
                heard.queue,
                heard.name,
                write_id(heard.member),
            )
        )
        self.rows += 1
