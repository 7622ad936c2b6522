"""Puts one question, or one change, to the shards. A single Redis is its own one shard."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from redis import exceptions

from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE, Client

T = TypeVar("T")
_SURVEY_TIMEOUT_S = 2.0
_quick_clients: weakref.WeakKeyDictionary[Client, Client] = weakref.WeakKeyDictionary()


class ShardsDownError(exceptions.ConnectionError):
    """Some of a Cluster's shards could not be asked."""


def name_shards(numbers: Iterable[int]) -> str:
    *others, last = map(str, sorted(numbers))
    return f"shards {', '.join(others)} and {last}" if others else f"shard {last}"


def _quick(broker: Broker) -> Broker:
    if not broker.client.shards:
        return broker
    if (client := _quick_clients.get(broker.client)) is None:
        client = _quick_clients[broker.client] = Client(broker.client.server, _SURVEY_TIMEOUT_S)
    return broker.through(client)


class Survey:
    """One round of questions, which goes on without the shards that do not answer.

    A shard that has failed is not asked again. Once all have, that is an error.
    Unless it is `patient`, it gives up on a silent shard sooner than the broker would.
    """

    def __init__(self, broker: Broker, *, patient: bool = False) -> None:
        self.broker = broker if patient else _quick(broker)
        self.shards = self.broker.shards
        # By a shard's number: what it failed with.
        self.down: dict[int, Exception] = {}

    def ask(self, shard: Broker, question: Callable[[Broker], T]) -> T | None:
        """None if the shard is down."""
        return next(self._answers([shard], question), None)

    def each(self, question: Callable[[Broker], T]) -> list[T]:
        return list(self._answers(self.shards, question))

    def first(self, question: Callable[[Broker], T]) -> T | None:
        """The first answer that is true. The shards after it are not asked."""
        return next(filter(None, self._answers(self.shards, question)), None)

    def any(self, question: Callable[[Broker], T]) -> T:
        """For what every shard knows."""
        return next(self._answers(self.shards, question))

    def require_all(self, consequence: str = "") -> None:
        if self.down:
            raise self._error(self.down, consequence)

    def _answers(self, shards: Iterable[Broker], question: Callable[[Broker], T]) -> Iterator[T]:
        for shard in shards:
            if shard.number in self.down:
                continue
            try:
                answer = question(shard)
            except UNREACHABLE as error:
                self.down[shard.number] = error
                if all(one.number in self.down for one in self.shards):
                    raise
            else:
                yield answer

    def _error(self, down: Mapping[int, Exception], consequence: str) -> ShardsDownError:
        cause = str(next(iter(down.values()))).rstrip(".")
        return ShardsDownError(
            f"{name_shards(down)} of {len(self.shards)} did not answer ({cause}){consequence}"
        )


def ask_all(broker: Broker, question: Callable[[Broker], T]) -> list[T]:
    """Every shard's answer, or an error that names those that gave none."""
    survey = Survey(broker, patient=True)
    answers = survey.each(question)
    survey.require_all()
    return answers


def change_all(broker: Broker, change: Callable[[Broker], T]) -> list[T]:
    """Changes every shard that can be reached, and only then raises for the rest."""
    survey = Survey(broker, patient=True)
    answers = survey.each(change)
    survey.require_all(". The change was made on the others; make it again when all are back")
    return answers


def look_on_all(broker: Broker, question: Callable[[Broker], T | None]) -> list[T]:
    """The answers that are true. With none, a shard that could not be asked is an error."""
    survey = Survey(broker, patient=True)
    if not (found := [answer for answer in survey.each(question) if answer]):
        survey.require_all(", and the task may be there")
    return found


def by_home(broker: Broker, names: Iterable[str]) -> dict[Broker, list[str]]:
    """Tenants, or copies' names, by their shard."""
    found = defaultdict(list)
    for name in names:
        found[broker.home_of(name)].append(name)
    return found


def shards_down(broker: Broker) -> list[int]:
    """It does not call a single Redis."""
    survey = Survey(broker)
    if broker.is_sharded:
        survey.each(lambda shard: shard.read())
    return sorted(survey.down)


def time_ms(broker: Broker) -> int:
    """The store's time."""
    return int(Survey(broker).any(lambda shard: shard.read()[0]))
