"""Numbers calls to Redis, so that a script knows a repeat after a lost reply."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field

from fairqueue._process import PerProcess


@dataclass(slots=True)
class Sender:
    """Redis remembers the last `seq` of each name, so only one call may use a sender at a time."""

    name: str = field(default_factory=lambda: secrets.token_hex(8))
    seq: int = 0


# Two processes with one sender name would have each other's calls dropped as repeats.
_free: PerProcess[list[Sender]] = PerProcess(list)


def take() -> Sender:
    """A sender, with the number for a new call."""
    try:
        sender = _free.get().pop()
    except IndexError:
        sender = Sender()
    sender.seq += 1
    return sender


def give_back(sender: Sender) -> None:
    """Only after Redis has replied. A call with no reply may still be on its way there."""
    _free.get().append(sender)
