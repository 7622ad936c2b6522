"""Runs a fleet's workers as child processes, until a signal ends them."""

from __future__ import annotations

import ctypes
import functools
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

# A worker that exits with an error sooner than this after its first start cannot start at all.
_SETTLED_S = 30.0
_MOST_BACKOFF_S = 30.0
_PR_SET_PDEATHSIG = 1


def _stop_with_parent() -> Callable[[], object] | None:
    """On Linux, a worker shuts down warm if the fleet is killed outright."""
    if sys.platform != "linux":
        return None
    return functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM))


@dataclass
class _Child:
    name: str
    command: list[str]
    process: subprocess.Popen[bytes] | None = None
    # When its process started. While it has none, when the next one is to start.
    at: float = 0
    backoff_s: float = 0


class Supervisor:
    """It runs on the main thread. Signal handlers only add to `_signals`, for `run` to act on."""

    def __init__(self, commands: Mapping[str, list[str]], say: Callable[[str], None]) -> None:
        self._children = [_Child(name, command) for name, command in commands.items()]
        self._say = say
        self._signals: list[int] = []
        self._is_stopping = self._was_interrupted = False
        self._exit_code = 0

    def run(self) -> int:
        for number in (
            signal.SIGTERM,
            signal.SIGINT,
            signal.SIGHUP,
            signal.SIGQUIT,
            signal.SIGUSR1,
        ):
            # `nohup` ignores SIGHUP, which must stay so.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self._signals.append(number))
        while self._children:
            while self._signals:
                self._forward(self._signals.pop(0))
            self._children = [child for child in self._children if self._tend(child)]
            time.sleep(0.1)
        return self._exit_code

    def _forward(self, number: int) -> None:
        if number == signal.SIGUSR1:
            self._send(number)
        elif number == signal.SIGQUIT or (number == signal.SIGINT and self._was_interrupted):
            self._stop(signal.SIGQUIT, "Cold shutdown.")
        else:
            # The terminal sends Ctrl-C to the workers too, and Celery takes a second SIGINT as a
            # cold shutdown. So the first is passed on as SIGTERM.
            self._was_interrupted |= number == signal.SIGINT
            self._stop(signal.SIGTERM, "Warm shutdown: running tasks finish first.")

    def _stop(self, number: int, message: str) -> None:
        self._is_stopping = True
        self._send(number)
        self._say(message)

    def _send(self, number: int) -> None:
        for child in self._children:
            if child.process:
                child.process.send_signal(number)

    def _tend(self, child: _Child) -> bool:
        """Returns whether the child is still part of the fleet."""
        now = time.monotonic()
        if not child.process:
            if now >= child.at and not self._is_stopping:
                child.process = subprocess.Popen(child.command, preexec_fn=_stop_with_parent())
                child.at = now
                self._say(f"Started {child.name} as process {child.process.pid}.")
            return not self._is_stopping
        if (code := child.process.poll()) is None:
            return True
        # A signal to the whole group may end the child before the fleet has acted on its own.
        if self._signals:
            return True
        child.process, is_young = None, now - child.at < _SETTLED_S
        if self._is_stopping or code == 0:
            self._say(f"{child.name} has stopped.")
            return False
        if code > 0 and is_young and not child.backoff_s:
            self._exit_code = code
            self._stop(signal.SIGTERM, f"{child.name} cannot start (exit {code}); the fleet stops.")
            return False
        child.backoff_s = min(_MOST_BACKOFF_S, max(1, 2 * child.backoff_s)) if is_young else 1
        child.at = now + child.backoff_s
        how = f"exit {code}" if code > 0 else f"signal {-code}"
        self._say(f"{child.name} died ({how}), and restarts in {child.backoff_s:g}s.")
        return True
