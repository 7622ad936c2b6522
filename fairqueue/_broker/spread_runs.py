"""A fan-out over several shards of a Cluster. `life/whole_runs.lua` has its rules."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE
from fairqueue._broker.groups import RunOptions

_PAGE = 2000


class Plan:
    """How a run starts. `order` has each item's shard, and the first is the lead."""

    def __init__(self, run: RunOptions, order: bytes) -> None:
        self._run, self._order, self._allowed = run, order, Counter(order[: run.width])

    def of_part(self, shard: int) -> str:
        run = self._run if shard == self._order[0] else replace(self._run, callback=None)
        return run.pack({"lead": self._order[0], "allowed": self._allowed[shard], "let_in": 0})

    def of_whole(self) -> tuple[str, bytes]:
        """Its first state, and the order."""
        parts = {shard: {"allowed": self._allowed[shard], "ended": 0} for shard in set(self._order)}
        whole = {"total": len(self._order), "allowed": self._allowed.total(), "parts": parts}
        return json.dumps(whole), self._order


def read_whole(lead: Broker, run_id: str) -> tuple[int, list[Broker]] | None:
    """How many items it has, and their shards."""
    if not (stored := lead.client.command("GET", lead.keys.run(run_id, "whole"))):
        return None
    whole = json.loads(stored)
    return whole["total"], [lead.whole.shards[int(number)] for number in whole["parts"]]


def add_up(total: int, parts: list[dict[str, Any]], *, is_complete: bool) -> dict[str, Any]:
    """The state of one run. It has stopped only when no part can start another item."""
    counts = {name: sum(part.get(name, 0) for part in parts) for name in ("running", *"oftn")}
    has_stopped = is_complete and all(
        part.get("done") or part.get("cancelled") or part["overdue"] for part in parts
    )
    return counts | {
        "total": total,
        "done": has_stopped and not counts["running"],
        "cancelled": has_stopped and any(part.get("cancelled") for part in parts),
        "overdue": has_stopped and any(part["overdue"] for part in parts),
    }


def has_ended(lead: Broker, run_id: str) -> bool:
    return bool(lead.client.command("EXISTS", lead.keys.run(run_id, "done")))


def read_results(lead: Broker, run_id: str, total: int) -> Iterator[bytes]:
    for start in range(0, total, _PAGE):
        indexes = range(start, min(total, start + _PAGE))
        order = lead.client.command("GETRANGE", lead.keys.run(run_id, "order"), start, indexes[-1])
        by_shard: dict[int, list[int]] = {}
        for index, number in zip(indexes, order, strict=False):
            by_shard.setdefault(number, []).append(index)
        found: dict[int, bytes | None] = {}
        for number, own in by_shard.items():
            shard = lead.whole.shards[number]
            page = shard.client.command("HMGET", shard.keys.run(run_id, "items"), *own)
            found.update(zip(own, page, strict=True))
        yield from (found.get(index) or b"" for index in indexes)


def carry_news(part: Broker, run_id: str, lead_number: str, *news: str) -> None:
    """It carries the answers back too, so that the next item waits for no other worker."""
    lead = part.whole.shards[int(lead_number)]
    stamp, *answers = lead.run("hear_news", run_id, part.number, *news)
    arrived = []
    for answer in answers:
        with contextlib.suppress(*UNREACHABLE):
            carry_answer(lead, *answer.decode().split(" ")[1:])
            arrived.append(answer)
    if arrived:
        lead.run("carry_mail", 0, stamp, *arrived)


def carry_answer(lead: Broker, run_id: str, group_id: str, shard: str, *answer: str) -> None:
    """The part's sweeps let in what one call does not."""
    lead.whole.shards[int(shard)].run("hear_answer", run_id, group_id, lead.number, *answer)


def carry_check(part: Broker, run_id: str, lead_number: str) -> None:
    """Repeats the whole's answer, and has the part repeat its news.

    The lead's part has that done for all, since one that is lost or closed asks for nothing. Its
    own turn is last, which keeps this letter until all have been reached.
    """
    lead = part.whole.shards[int(lead_number)]
    whole = json.loads(lead.client.command("GET", lead.keys.run(run_id, "whole")) or "null")
    own = str(part.number)
    if not whole:
        return carry_answer(lead, run_id, "-", own, "0", "1", "1")
    flags = [str(int(bool(whole.get(name)))) for name in ("cancelled", "closed")]
    others = [one for one in whole["parts"] if one != own] if own == lead_number else []
    for shard in [*others, own]:
        allowed = str(whole["parts"][shard]["allowed"])
        carry_answer(lead, run_id, whole["group"], shard, allowed, *flags, "check")
    return None
