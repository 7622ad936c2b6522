"""Lets any thread ask for a fetch, which then runs on the consumer's thread."""

from __future__ import annotations

import contextlib
import math
import socket
import threading
import time
from collections.abc import Callable
from typing import Any


class HubAlarm:
    """For the prefork, thread and solo pools, whose consumer runs on kombu's event loop.

    Any thread may call `ring`. Everything else belongs to the consumer's thread.
    """

    def __init__(self, hub: Any) -> None:
        self._hub = hub
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        # A byte is on its way to the event loop, so a further ring need not send one.
        self._is_due = False
        self._timer_at = math.inf
        self._skips_a_turn = False

    def start(self, run: Callable[[], None]) -> None:
        """Call each time that the event loop starts, since it forgets its readers and timers."""
        self._hub.add_reader(self._reader, self._on_readable, run)
        self._is_due, self._timer_at = False, math.inf
        self.ring()

    def ring(self) -> None:
        if not self._is_due:
            self._is_due = True
            with contextlib.suppress(BlockingIOError):
                self._writer.send(b"!")

    def ring_in(self, delay_s: float) -> None:
        if (at := time.monotonic() + delay_s) < self._timer_at - 0.001:
            self._timer_at = at
            self._hub.call_later(delay_s, self._on_timer)

    def let_pool_go_first(self) -> None:
        """Prefork writes a job to its child at the next turn's end, which a fetch would delay."""
        self._skips_a_turn = True

    def _on_timer(self) -> None:
        self._timer_at = math.inf
        self.ring()

    def _on_readable(self, run: Callable[[], None]) -> None:
        if self._skips_a_turn:
            self._skips_a_turn = False
            return
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)
        self._is_due = False
        run()


class ThreadAlarm:
    """For gevent and eventlet, which have no event loop of kombu's. It runs on its own greenlet.

    Any greenlet may call `ring`. Only `run` itself may call `ring_in`.
    """

    def __init__(self) -> None:
        self._rung = threading.Event()
        self._timer_at = math.inf
        self._thread: threading.Thread | None = None

    def start(self, run: Callable[[], None]) -> None:
        if not self._thread:
            self._thread = threading.Thread(
                target=self._loop, args=(run,), name="fairqueue-pull", daemon=True
            )
            self._thread.start()
        self.ring()

    def ring(self) -> None:
        self._rung.set()

    def ring_in(self, delay_s: float) -> None:
        self._timer_at = min(self._timer_at, time.monotonic() + delay_s)

    def let_pool_go_first(self) -> None:
        """A green pool starts its jobs while a fetch waits."""

    def _loop(self, run: Callable[[], None]) -> None:
        while True:
            self._rung.wait(min(3600, max(0, self._timer_at - time.monotonic())))
            self._rung.clear()
            self._timer_at = math.inf
            run()


Alarm = HubAlarm | ThreadAlarm
