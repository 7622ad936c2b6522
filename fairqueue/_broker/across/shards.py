"""The shards as one worker reaches them. One that fails is left alone, and the rest go on."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from fairqueue._broker import mail
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE, Client

logger = logging.getLogger("fairqueue")
T = TypeVar("T")

_WARN_EVERY_S = 60
_MOST_BUNDLES = 1000


class Backlog(deque[T]):
    """What is still to be sent to one shard. Any thread may add to it, or send some."""

    @contextlib.contextmanager
    def taking(self, most: int) -> Iterator[list[T]]:
        """They go back to the front if the caller fails."""
        taken: list[T] = []
        with contextlib.suppress(IndexError):
            while len(taken) < most and self:
                taken.append(self.popleft())
        try:
            yield taken
        except BaseException:
            self.extendleft(reversed(taken))
            raise


class Shards:
    """Any thread may use it. Only `probe` calls a shard that is down, since that may take long."""

    def __init__(self, broker: Broker, on_letters: Callable[[], None] = lambda: None) -> None:
        self.broker = broker.through(Client(broker.client.server))
        self.all = self.broker.shards
        self.down: set[int] = set()
        self._on_letters = on_letters
        # Letters that have been lent, and by which shard. One that is dropped is lent again.
        self._bundles: deque[tuple[int, list[bytes]]] = deque(maxlen=_MOST_BUNDLES)
        self._warned_at: dict[int, float] = {}
        self._are_logged: set[int] = set()

    def is_up(self, number: int) -> bool:
        return number not in self.down

    def numbers_up(self) -> Iterator[int]:
        return (number for number in range(len(self.all)) if number not in self.down)

    @contextlib.contextmanager
    def trying(self, number: int) -> Iterator[Broker]:
        """An error inside takes the shard for down, and goes no further."""
        try:
            yield self.all[number]
        except Exception as error:
            self.down.add(number)
            if time.monotonic() - self._warned_at.get(number, -math.inf) >= _WARN_EVERY_S:
                self._warned_at[number] = time.monotonic()
                self._are_logged.add(number)
                logger.warning(
                    "Cannot use shard %d of the store, and will keep trying; its work waits: %s",
                    *(number, error),
                    exc_info=not isinstance(error, UNREACHABLE),
                )

    def probe(self) -> list[int]:
        """Returns those that are back."""
        back = []
        for number in sorted(self.down):
            with self.trying(number) as shard:
                shard.read()
                self.down.discard(number)
                back.append(number)
                if number in self._are_logged:
                    self._are_logged.discard(number)
                    logger.warning("Shard %d of the store works again", number)
        return back

    def post(self, number: int, letters: list[bytes]) -> None:
        if letters:
            self._bundles.append((number, letters))
            self._on_letters()

    def carry_letters(self) -> None:
        while self._bundles:
            try:
                number, letters = self._bundles.popleft()
            except IndexError:
                return  # Another thread took the last one.
            with contextlib.suppress(*UNREACHABLE):
                mail.carry(self.all[number], letters)
