"""The chaos run's tasks. They and their workers note all that the tally needs, outside Redis.

A try is one published message, and has a name of its own. A try may run more than once, and each
of those runs may send a retry, so a task can have more tries than it asked for.
"""

import logging
import os
import secrets
import time

from celery import signals
from celery.exceptions import Reject, Retry, WorkerLostError
from celery.worker.request import Request
from kombu.asynchronous import get_event_loop

from tests.support.tasks import note

_LATE = {"acks_late": True, "reject_on_worker_lost": True}
OPTIONS = {
    "plain": _LATE,
    "charged": _LATE | {"ignore_result": True},
    "free": _LATE | {"ignore_result": True, "charge_retries": False},
    "refunded": _LATE | {"ignore_result": True, "refund_on": ["failed", "dead"]},
    "early": {"ignore_result": True, "queue": "early"},
}


def name_a_try():
    return f"try-{secrets.token_hex(6)}"


class NotingRequest(Request):
    """Notes moments on both sides of the start and the end of a slot's use, in the worker itself.

    Celery subclasses this, and replaces two of these methods. So they are wrapped on the instance.
    """

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._received_at, self._run, self._has_ended = time.time(), secrets.token_hex(6), False
        self._had_succeeded = False
        execute, on_success = self.execute_using_pool, self.on_success

        def noting_start(pool):
            self._note("given", name=self.kwargs["name"], received_at=self._received_at)
            result = execute(pool)
            self._in_pool_at = time.time()
            return result

        def noting_result(result):
            try:
                return on_success(result)
            finally:
                self._note_end("succeeded")

        self.execute_using_pool, self.on_success = noting_start, noting_result

    def on_failure(self, exc_info, *args, **kwargs):
        try:
            return super().on_failure(exc_info, *args, **kwargs)
        finally:
            kinds = {
                Retry: "retried",
                WorkerLostError: "succeeded" if self._had_succeeded else "lost",
            }
            self._note_end(kinds.get(exc_info.type, "failed"))

    def _success_was_stored(self):
        """Celery 5.7 asks this of a lost child's task, and if so does not run it again."""
        self._had_succeeded = super()._success_was_stored()
        return self._had_succeeded

    def _note(self, event, **fields):
        note(self.task.folder, event, worker=self.hostname, run=self._run, **fields)

    def _note_end(self, outcome):
        if not self._has_ended:
            self._has_ended = True
            self._note("done", outcome=outcome, least_s=time.time() - self._in_pool_at)
            if loop := get_event_loop():
                loop.call_soon(self._note, "moved on")


class _FailedSettles(logging.Handler):
    """`settle` does not raise if Redis is out of reach. It logs that."""

    count = 0

    def emit(self, record):
        self.count += "keeps its estimates" in str(record.msg)


_failed_settles = _FailedSettles()


def add_tasks(fq, tasks, folder):
    def settle(cost):
        while True:
            before = _failed_settles.count
            fq.current.settle(cost=cost)
            if _failed_settles.count == before:
                return
            time.sleep(0.2)

    def retry(self, estimate, true_cost):
        """A retry inherits its cost, unless a `settle` in an earlier run may have changed that."""
        options = {"countdown": 0, "throw": False} | ({"cost": estimate} if true_cost else {})
        while True:
            name = name_a_try()
            note(folder, "retrying", id=self.request.id, name=name)
            try:
                sent = self.retry(kwargs=self.request.kwargs | {"name": name}, **options)
            except Reject:
                time.sleep(0.2)
                continue
            note(folder, "retried", name=name)
            return sent

    def job(self, name, estimate, seconds=0, true_cost=None, retries=0, fails=False, until=None):
        where = {"id": self.request.id, "task": self.name, "name": name}
        note(folder, "start", **where, member=fq.current.member)
        if until:
            tasks.hold.run(None, until)
        time.sleep(seconds)
        if true_cost:
            note(folder, "settling", name=name)
            settle(true_cost)
        if self.request.retries < retries:
            raise retry(self, estimate, true_cost)
        note(folder, "end", **where)
        if fails:
            raise ValueError("on purpose")

    for kind, options in OPTIONS.items():
        usual = {"bind": True, "shared": False, "max_retries": None, "throws": (ValueError,)}
        made = fq.task(name=kind, Request=NotingRequest, folder=folder, **usual, **options)(job)
        setattr(tasks, kind, made)


def setup(fleet, policy):
    """`fleet.setup`, with these tasks too."""
    tasks = fleet.setup(policy, imports=[__name__])
    add_tasks(fleet.fq, tasks, fleet.folder)
    return tasks


if "FAIRQUEUE_TEST_FOLDER" in os.environ:  # In one of a fleet's processes.
    from tests.support import app

    _folder = os.environ["FAIRQUEUE_TEST_FOLDER"]
    add_tasks(app.fq, app.tasks, _folder)
    logging.getLogger("fairqueue").addHandler(_failed_settles)

    @signals.task_failure.connect
    def _note_loss(kwargs, einfo, **_):
        if einfo is None:  # It was not the task that raised.
            note(_folder, "given up", name=kwargs["name"])

    @signals.worker_shutdown.connect
    def _note_exit(sender, **_):
        note(_folder, "gone", worker=sender.hostname)
