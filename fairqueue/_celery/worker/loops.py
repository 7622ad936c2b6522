"""A worker's background threads, and the small ones among them: each waits on one thing."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from kombu.exceptions import OperationalError
from redis import RedisError

from fairqueue._broker import leasing
from fairqueue._broker.broker import Broker
from fairqueue._celery.worker.adoption import Adoption
from fairqueue._celery.worker.puller import Puller
from fairqueue._celery.worker.reporting import Reporter
from fairqueue._errors import LayoutError

logger = logging.getLogger("fairqueue")


class Chore:
    """Calls `step` until stopped. A step returns how long to rest, or None for until nudged."""

    def __init__(self, name: str, step: Callable[[], float | None]) -> None:
        self.is_stopped = False
        self._name, self._step = name, step
        self._nudged = threading.Event()
        self._thread = threading.Thread(target=self._loop, name=f"fairqueue-{name}", daemon=True)
        self._thread.start()

    def nudge(self) -> None:
        self._nudged.set()

    def stop(self, wait_s: float = 0) -> None:
        self.is_stopped = True
        self.nudge()
        self._thread.join(wait_s)

    def _loop(self) -> None:
        while not self.is_stopped:
            self._nudged.clear()
            try:
                rest_s = self._step()
            except (RedisError, OSError, OperationalError, LayoutError) as error:
                logger.debug("The %s thread cannot reach Redis: %s", self._name, error)
                rest_s = 0.1
            except Exception:
                logger.exception("The %s thread failed, and goes on", self._name)
                rest_s = 1
            if rest_s != 0:
                self._nudged.wait(rest_s)


class Waiter:
    """Blocks in Redis while the worker has a free slot, and rings when work arrives."""

    def __init__(self, broker: Broker, puller: Puller, queues: list[str]) -> None:
        self.queues = queues
        self._broker, self._puller = broker, puller
        self._is_retired = False

    def retire(self) -> None:
        self._is_retired = True

    def step(self) -> float:
        puller = self._puller
        if not puller.is_hungry.wait(1):
            return 0
        try:
            token = leasing.wait_for_work(self._broker, self.queues, 5)
        except BaseException:
            puller.alarm.ring()
            raise
        if token and puller.is_hungry.is_set() and not self._is_retired:
            puller.is_hungry.clear()
            puller.alarm.ring()
        elif token:
            leasing.pass_on(self._broker, token)
        return 0


class Intake:
    """Looks in the stock lists once a second, and more often while stock producers are active."""

    def __init__(self, broker: Broker, puller: Puller, adoption: Adoption) -> None:
        self._broker, self._puller, self._adoption = broker, puller, adoption
        self._found_at = self._restored_at = float("-inf")

    def step(self) -> float:
        policy, now = self._broker.policy(), time.monotonic()
        if self._adoption.take_in([q for q in self._puller.queues() if policy._queue(q).enabled]):
            self._found_at = now
            return 0.002
        if now - self._restored_at > 30:
            self._restored_at = now
            self._adoption.restore_abandoned()
        return min(1.0, max(0.02, (now - self._found_at) / 20))


class Reports:
    """Reports ended tasks, apart from the worker's loop so that live work never waits for it."""

    def __init__(self, puller: Puller, reporter: Reporter) -> None:
        self.elsewhere: list[str] = []
        self.is_closing = False
        self._puller, self._reporter = puller, reporter

    def _go_on(self) -> bool:
        for _ in range(100):
            if not self._puller.is_catching_up:
                break
            time.sleep(0.01)
        return not self.is_closing

    def step(self) -> None:
        own, others, self.elsewhere = self._puller.queues(), self.elsewhere, []
        for queue in own + [q for q in others if q not in own and self._reporter.can_report(q)]:
            self._reporter.drain(queue, self._go_on)
