"""Writes a trace of a live system. It only subscribes to what `life/trace.lua` publishes."""

from __future__ import annotations

import contextlib
import csv
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from fairqueue._broker.broker import Broker
from fairqueue._broker.names import unescape
from fairqueue._simulation.cells import write_id

COLUMNS = ("arrival_s", "tenant", "duration_s", "cost", "deadline_s", "queue", "task", "member")
_POLL_S, _FOLLOW_EVERY_S = 0.1, 1.0
_LINES_A_TURN = 100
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


class _Listener:
    """Hears one shard. A script sees only the subscribers on its own node."""

    def __init__(self, shard: Broker) -> None:
        self.shard = shard
        self.connection: Any = None

    def read_meta(self, field: str) -> Any:
        return self.shard.client.command("HGET", self.shard.keys.meta, field)

    def subscribe(self, born: bytes) -> None:
        self.close()
        self.connection = self.shard.client.new_connection()
        self.connection.send_command("SUBSCRIBE", self.shard.keys.trace(born.decode()))
        self.connection.read_response(push_request=True)

    def close(self) -> None:
        if self.connection:
            self.connection.disconnect()


def _wait_for(listener: _Listener, field: str, gives_up_at: float) -> bytes:
    while not (value := listener.read_meta(field)):
        if time.monotonic() > gives_up_at:
            raise NoWorkerError(
                f"No worker answered in {_PATIENCE_S:g} s. Start one for this app, and check "
                "that its Redis user may run PUBSUB and PUBLISH."
            )
        time.sleep(_POLL_S)
    return bytes(value)


class Recorder:
    def __init__(self, broker: Broker) -> None:
        self.rows = self.estimated = self.left_out = self.moves = 0
        self._listeners = [_Listener(shard) for shard in broker.shards]
        self._follows_at = 0.0 if broker.is_sharded else math.inf
        self._writer: Any = None
        self._expired: list[_Heard] = []
        # By task name: how many ran, and their seconds.
        self._runs: dict[str, tuple[int, float]] = {}

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Subscribes, and waits until a worker has noticed and switched recording on."""
        gives_up_at = time.monotonic() + _PATIENCE_S
        try:
            for listener in self._listeners:
                listener.subscribe(_wait_for(listener, "born", gives_up_at))
            gives_up_at = time.monotonic() + _PATIENCE_S
            for listener in self._listeners:
                _wait_for(listener, "trace", gives_up_at)
            yield
        finally:
            for listener in self._listeners:
                listener.close()

    def write(
        self, output: TextIO, for_s: float, most: float, on_progress: Callable[[float], None]
    ) -> None:
        """`on_progress` gets the seconds so far. However this ends, the output is a whole trace."""
        self._writer = csv.writer(output, lineterminator="\n")
        self._writer.writerow(COLUMNS)
        began_at = time.monotonic()
        try:
            while (so_far_s := time.monotonic() - began_at) < for_s and self.rows < most:
                ready = [it for it in self._listeners if self._hear_some(it, most)]
                if not ready:
                    output.flush()
                    self._listeners[0].connection.can_read(timeout=_POLL_S)
                self._follow_shards()
                on_progress(so_far_s)
        finally:
            self._write_expired()

    def _hear_some(self, listener: _Listener, most: float) -> bool:
        """Returns whether it had anything."""
        for count in range(_LINES_A_TURN):
            if self.rows >= most or not listener.connection.can_read(timeout=0):
                return bool(count)
            self._hear(listener.connection.read_response(push_request=True)[-1])
        return True

    def _follow_shards(self) -> None:
        """A shard that has moved finds nobody listening on its new node, and falls silent."""
        if time.monotonic() < self._follows_at:
            return
        self._follows_at = time.monotonic() + _FOLLOW_EVERY_S
        for listener in self._listeners:
            if not listener.read_meta("trace") and (born := listener.read_meta("born")):
                listener.subscribe(born)
                self.moves += 1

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
