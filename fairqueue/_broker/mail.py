"""Carries letters between the shards of a Cluster. `lua/records/mail.lua` has their rules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from fairqueue._broker import spread, spread_runs
from fairqueue._broker.across import visits
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE

# By a letter's kind. Each is given the shard that posted it, and the rest of its words.
_CARRIERS: dict[str, Callable[..., object]] = {
    "turn": visits.carry_turn,
    "wait": visits.carry_wait,
    "group-accept": spread.carry_acceptance,
    "group-ask": spread.carry_question,
    "run-news": spread_runs.carry_news,
    "run-answer": spread_runs.carry_answer,
    "run-check": spread_runs.carry_check,
}


def carry(shard: Broker, lent: Sequence[bytes]) -> None:
    """Delivers what a script has lent, and what the shard has posted since.

    A letter whose shard is down stays, and so does one of a later release's kind.
    """
    while lent:
        stamp, *letters = lent
        arrived = []
        for letter in letters:
            kind, *words = letter.decode().split(" ")
            with contextlib.suppress(*UNREACHABLE):
                if kind in _CARRIERS:
                    _CARRIERS[kind](shard, *words)
                    arrived.append(letter)
        lent = shard.run("carry_mail", int(bool(arrived)), stamp, *arrived)


def carry_all(broker: Broker) -> bool:
    """For a caller that is no worker. Returns whether any shard had a letter."""
    had_any = False
    for shard in broker.shards if broker.is_sharded else ():
        lent = shard.run("carry_mail", 1, "")
        carry(shard, lent)
        had_any = had_any or bool(lent)
    return had_any
