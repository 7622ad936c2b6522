"""A demo's own processes, which never see the user's settings and never outlive the demo."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

# CELERY_BROKER_URL and its like would win over the app, and send the load to the user's own
# broker. Django's settings would be loaded by any worker.
USERS_SETTINGS = ("CELERY_", "DJANGO_")
_PATIENCE_S = 90


class DemoError(RuntimeError):
    pass


class Processes:
    """They run in `folder`, and are killed when `stack` closes."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack, **env: str) -> None:
        self._folder, self._stack = folder, stack
        self._env = {k: v for k, v in os.environ.items() if not k.startswith(USERS_SETTINGS)} | env
        self._started: dict[str, subprocess.Popen[bytes]] = {}
        self._may_end: set[str] = set()

    def start_worker(self, role: str, app: str, *options: str) -> None:
        alone = ("--without-mingle", "--without-gossip")
        self._start(role, "celery", "-A", app, "worker", *options, *alone)

    def start_program(self, role: str, module: str) -> None:
        self._may_end.add(role)
        self._start(role, module)

    def check(self) -> None:
        for role, process in self._started.items():
            status = process.poll()
            if status is not None and (status or role not in self._may_end):
                log = (self._folder / f"{role}.log").read_text(errors="replace")[-2000:]
                raise DemoError(f"The demo's {role} ended early, with status {status}:\n{log}")

    def _start(self, role: str, *module: str) -> None:
        with open(self._folder / f"{role}.log", "wb") as log:
            process = self._started[role] = subprocess.Popen(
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


def wait(watched: Iterable[Processes], is_over: Callable[[], bool], what: str) -> None:
    watched, gives_up_at = list(watched), time.monotonic() + _PATIENCE_S
    while not is_over():
        for processes in watched:
            processes.check()
        if time.monotonic() > gives_up_at:
            raise DemoError(f"The demo waited {_PATIENCE_S} s for {what}, and gave up.")
        time.sleep(0.1)
