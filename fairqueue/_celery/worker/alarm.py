"""Runs the puller on the worker's own loop, when asked to from any thread."""

from __future__ import annotations

import contextlib
import math
import socket
import threading
import time
from collections.abc import Callable
from typing import Any


class HubAlarm:
    """For the prefork, thread and solo pools, whose consumer runs on kombu's event loop."""

    def __init__(self, hub: Any, run: Callable[[], None]) -> None:
        self._hub, self._run = hub, run
        self._bell, self._ringer = socket.socketpair()
        self._bell.setblocking(False)
        self._ringer.setblocking(False)
        self._is_due = False
        self._timer_at = math.inf

    def start(self) -> None:
        self._hub.add_reader(self._bell, self._on_bell)
        self._is_due, self._timer_at = False, math.inf
        self.ring()

    def ring(self) -> None:
        if not self._is_due:
            self._is_due = True
            with contextlib.suppress(BlockingIOError):
                self._ringer.send(b"!")

    def ring_in(self, delay_s: float) -> None:
        if (at := time.monotonic() + delay_s) < self._timer_at - 0.001:
            self._timer_at = at
            self._hub.call_later(delay_s, self._on_timer)

    def _on_timer(self) -> None:
        self._timer_at = math.inf
        self.ring()

    def _on_bell(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._bell.recv(4096)
        self._is_due = False
        self._run()


class ThreadAlarm:
    """For gevent and eventlet, where a thread is a greenlet beside the consumer's own."""

    def __init__(self, run: Callable[[], None]) -> None:
        self._run = run
        self._bell = threading.Event()
        self._timer_at = math.inf
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if not self._thread:
            self._thread = threading.Thread(target=self._loop, name="fairqueue-pull", daemon=True)
            self._thread.start()
        self.ring()

    def ring(self) -> None:
        self._bell.set()

    def ring_in(self, delay_s: float) -> None:
        self._timer_at = min(self._timer_at, time.monotonic() + delay_s)

    def _loop(self) -> None:
        while True:
            self._bell.wait(min(3600, max(0, self._timer_at - time.monotonic())))
            self._bell.clear()
            self._timer_at = math.inf
            self._run()
