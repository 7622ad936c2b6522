"""A worker's background threads, and the small ones among them: each waits on one thing."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from kombu.exceptions import OperationalError
from redis import RedisError

from fairqueue._broker import leasing
from fairqueue._broker.broker import Broker
from fairqueue._broker.leasing import QueueList
from fairqueue._celery.worker import databases
from fairqueue._celery.worker.alarm import Alarm
from fairqueue._celery.worker.reporting import Reporter
from fairqueue._celery.worker.subscription import Subscription
from fairqueue._errors import LayoutError

logger = logging.getLogger("fairqueue")
_WARN_EVERY_S = 60


class Loop:
    """A thread that calls `step` until it is stopped, whatever `step` raises.

    `step` returns how many seconds to rest, or None to rest until `wake` is set. Any thread may
    set `wake`, which cuts a rest short, or call `stop`.
    """

    def __init__(
        self, name: str, step: Callable[[], float | None], wake: threading.Event | None = None
    ) -> None:
        self.wake = wake or threading.Event()
        self._name, self._step = name, step
        self._is_stopped = False
        # These two belong to the loop's own thread.
        self._warned_at = -math.inf
        self._is_logged_as_failing = False
        self._thread = threading.Thread(target=self._run, name=f"fairqueue-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, wait_s: float = 0) -> None:
        self._is_stopped = True
        self.wake.set()
        if self._thread.is_alive():
            self._thread.join(wait_s)

    def _run(self) -> None:
        while not self._is_stopped:
            self.wake.clear()
            try:
                rest_s = self._step()
            except Exception as error:
                rest_s = self._note_failure(error)
            else:
                self._note_success()
            if rest_s != 0:
                self.wake.wait(rest_s)

    def _note_failure(self, error: Exception) -> float:
        """Logs at most one warning a minute. Returns how long to rest before the next try."""
        is_outage = isinstance(error, RedisError | OSError | OperationalError | LayoutError)
        level = logging.DEBUG
        if time.monotonic() - self._warned_at >= _WARN_EVERY_S:
            level, self._warned_at = logging.WARNING, time.monotonic()
            self._is_logged_as_failing = True
        message = "The %s thread failed, and will keep trying: %s: %s"
        logger.log(level, message, self._name, type(error).__name__, error, exc_info=not is_outage)
        return 0.1 if is_outage else 1

    def _note_success(self) -> None:
        if self._is_logged_as_failing:
            self._is_logged_as_failing = False
            logger.warning("The %s thread works again", self._name)


class Waiter:
    """Blocks in Redis while the worker has a free slot, and rings the alarm when work arrives.

    Redis gives each wake-up token to one worker. If this one cannot use it, it passes it on.
    The heartbeat's thread calls `follow`, and the consumer's calls `stop`.
    """

    def __init__(self, broker: Broker, wants_work: threading.Event, alarm: Alarm) -> None:
        self._broker, self._wants_work, self._alarm = broker, wants_work, alarm
        self._queues: QueueList | list[str] = []
        self._loop: Loop | None = None

    def follow(self, queues: QueueList | list[str]) -> None:
        """Waits on these queues from now on. A blocked call cannot change, so it is replaced."""
        if queues == self._queues:
            return
        self.stop()
        self._queues = queues
        if queues:
            # Its connection blocks for seconds at a time, so it has a longer timeout of its own.
            broker = self._broker.with_timeout(10)
            self._loop = Loop("wait", lambda: self._wait(broker, queues))
            self._loop.start()

    def stop(self) -> None:
        self._queues = []
        if self._loop:
            self._loop.stop()

    def _wait(self, broker: Broker, queues: QueueList | list[str]) -> float:
        if not self._wants_work.wait(1):
            return 0
        try:
            token = leasing.wait_for_work(broker, queues, 5)
        except BaseException:
            self._alarm.ring()  # The reply that was lost may have held a token.
            raise
        is_replaced = queues is not self._queues
        if token and self._wants_work.is_set() and not is_replaced:
            self._wants_work.clear()
            self._alarm.ring()
        elif token:
            leasing.pass_on(broker, token)
        return 0


class Reports:
    """Reports ended tasks on a thread of its own, so that live work never waits for a backend."""

    def __init__(
        self, subscription: Subscription, reporter: Reporter, is_fetch_behind: Callable[[], bool]
    ) -> None:
        self.wake = threading.Event()
        # The consumer's thread sets it.
        self.is_closing = False
        self._subscription, self._reporter = subscription, reporter
        self._is_fetch_behind = is_fetch_behind
        # The shards and queues that have reports: as any thread has noted them, and as this one
        # has taken them up.
        self._noted: deque[tuple[int, str]] = deque(maxlen=10_000)
        self._due: dict[tuple[int, str], None] = {}

    def note(self, queues: Iterable[str], shard: int = 0) -> None:
        self._noted.extend([(shard, queue) for queue in queues])
        self.wake.set()

    def step(self) -> None:
        while self._noted:
            self._due[self._noted.popleft()] = None
        own = set(self._subscription.queues())
        try:
            for shard, queue in list(self._due):
                # One that fails goes to the back, so that a shard which is down holds up no other.
                self._due[shard, queue] = self._due.pop((shard, queue))
                if queue in own or self._reporter.can_report(queue, shard):
                    self._reporter.drain_shard(queue, shard, self._may_take_more)
                del self._due[shard, queue]
        finally:
            databases.close_connections()

    def _may_take_more(self) -> bool:
        """Lets the puller go first, for up to a second, while it is behind with due tasks."""
        for _ in range(100):
            if not self._is_fetch_behind():
                break
            time.sleep(0.01)
        return not self.is_closing
