"""Starts Python processes by forking one that has already imported Celery and fairqueue.

Those imports are nine tenths of what starting a worker costs. A forked process has its own session,
environment, folder and output, builds its own app, and exits as any other does. The examples, the
docs' samples, the demo and the chaos run start theirs afresh, so that way is tested too.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
from pathlib import Path

IMPORTED = (
    "celery.bin.celery",
    "celery.apps.worker",
    "celery.backends.redis",
    "celery.concurrency.prefork",
    "celery.worker.components",
    "celery.worker.consumer",
    "kombu.transport.redis",
    "fairqueue",
)
# How the variables start that are read before the fork. Each set of values has its own nursery.
READ_EARLY = ("PYTHON", "C_FORCE_ROOT")
_asking = threading.Lock()


def can_start(command):
    """Only in a test, and not for gevent, which must patch before anything is imported."""
    is_python = command[:2] == [sys.executable, "-m"] or command[:3] == [sys.executable, "-u", "-c"]
    return is_python and "gevent" not in str(command) and "PYTEST_CURRENT_TEST" in os.environ


def start(command, env, folder, stdout, stderr):
    """`stdout` and `stderr` are paths, and may be the same."""
    for path in (stdout, stderr):
        path.write_bytes(b"")
    status = stdout.with_suffix(".status")
    status.unlink(missing_ok=True)
    request = {"arguments": command[1:], "env": env, "folder": folder, "status": status}
    request["outputs"] = stdout, stderr
    early = frozenset((name, value) for name, value in env.items() if name.startswith(READ_EARLY))
    with _asking:
        nursery = _nursery(early)
        print(json.dumps(request, default=str), file=nursery.stdin, flush=True)
        return Forked(command, int(nursery.stdout.readline()), status)


def run(command, env, folder, timeout):
    """Like `subprocess.run`, with the output captured as text."""
    with tempfile.TemporaryDirectory() as scratch:
        outputs = Path(scratch, "stdout"), Path(scratch, "stderr")
        process = start(command, env, folder, *outputs)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        texts = (path.read_text() for path in outputs)
        return subprocess.CompletedProcess(command, process.returncode, *texts)


@functools.cache
def _nursery(variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(READ_EARLY)}
    process = subprocess.Popen(
        [sys.executable, __file__],
        env=env | dict(variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    atexit.register(process.communicate)  # That ends its input, and waits for it.
    return process


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, pid, status):
        self.args, self.pid, self.returncode, self._status = arguments, pid, None, status

    def poll(self):
        if self.returncode is None and self._status.exists():
            self.returncode = json.loads(self._status.read_text() or "null")
        return self.returncode

    def wait(self, timeout=float("inf")):
        gives_up_at = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > gives_up_at:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve():
    """Returns a request in the child that is to run it. The nursery exits when its input ends."""
    statuses = {}

    def reap(*_):
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                Path(statuses.pop(ended[0])).write_text(str(os.waitstatus_to_exitcode(ended[1])))

    signal.signal(signal.SIGCHLD, reap)
    for line in sys.stdin:
        request = json.loads(line)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if pid := os.fork():
            statuses[pid] = request["status"]
        else:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        if not pid:
            # The child answers, so that its group exists before a test can signal it.
            os.setsid()
            os.write(1, b"%d\n" % os.getpid())
            return request
    sys.exit()


def _become(arguments, env, folder, outputs, status):
    for number, path in enumerate([os.devnull, *outputs]):
        os.dup2(opened := os.open(path, os.O_RDWR | os.O_APPEND), number)
        os.close(opened)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, folder)
    if arguments[0] == "-u":
        sys.stdout.reconfigure(line_buffering=True)
        del arguments[0]
    option, target, *rest = arguments
    sys.argv = [option, *rest]
    if option == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(target, "<string>", "exec"), vars(main))


if __name__ == "__main__":
    del sys.path[0]  # This folder, whose modules would hide others.
    for module in IMPORTED:
        importlib.import_module(module)
    gc.freeze()
    _become(**_serve())
