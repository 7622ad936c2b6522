"""The copies of resources that a worker holds for its tasks, each at its home shard."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from fairqueue._broker.across.shards import Backlog, Shards
from fairqueue._broker.across.visits import Step, resource_of, visit
from fairqueue._broker.leasing import CALL_LEASES

# Holder, copies and cap, as `flow/asking.lua` takes them.
Hold = dict[str, Any]

# As `flow/needs.lua` has it.
_KEEPS_AFTER = 2
_REQUEST = ("strand", "tenant", "queue", "weight", "place", "misses")
_UNHEARD = "unheard"


class Holds:
    """Only the thread that fetches tasks calls `take`. Any may call the rest."""

    def __init__(self, shards: Shards, worker_id: str) -> None:
        self._shards = shards
        self._names = (f"{worker_id}.h{number}" for number in itertools.count())
        self._releases = [Backlog[Step]() for _ in shards.all]

    def take(self, request: dict[str, Any]) -> dict[str, Any]:
        """The answer to a strand's request. It gets all of its copies, or holds none."""
        copies, holder = request["copies"], next(self._names)
        answer = {key: request[key] for key in ("strand", "ref", "turn", "place", "misses")}
        # Room is kept at all but the last, so that nothing is spent if a later one is closed.
        for copy in copies[:-1]:
            if (state := self._ask("keep", copy, request)[0]) != "in":
                return answer | self._wait_at(copy, state, request)
        hold: Hold = {"holder": holder, "copies": [], "cap": 0}
        next_place = len(copies) == 1 and request.get("next_place", False)
        for copy in reversed(copies):
            hold["copies"].append(copy)  # If its reply is lost, it may be held all the same.
            state, *rest = self._ask("take", copy, request, holder=holder, next_place=next_place)
            if state != "in":
                if state == _UNHEARD or hold["copies"][1:]:
                    self.release(hold, "unused")
                return answer | self._wait_at(copy, state, request)
            hold["cap"] = max(hold["cap"], rest[0])
        if next_waits := rest[1]:
            answer |= {"at": copies[0], "is_held": next_waits == b"held"}
            answer |= {"place": next_place, "misses": 0}
        return answer | {"hold": hold}

    def release(self, hold: Hold, outcome: str, took_us: int = 0, detail: str | int = "") -> None:
        """It takes effect at the next `send_releases` that reaches each home."""
        fields = {"holder": hold["holder"], "outcome": outcome, "took_us": took_us}
        for copy in hold["copies"]:
            self._later(Step("leave", copy, fields | {"detail": str(detail)}))

    @property
    def has_releases(self) -> bool:
        return any(self._releases)

    def send_releases(self) -> None:
        for number, backlog in enumerate(self._releases):
            while backlog and self._shards.is_up(number):
                with self._shards.trying(number) as home, backlog.taking(CALL_LEASES) as steps:
                    if steps:
                        self._shards.post(number, visit(home, steps).letters)

    def renew(self, running_us: Iterable[tuple[Hold, int]]) -> None:
        by_home = defaultdict(list)
        for hold, took_us in running_us:
            for copy in hold["copies"]:
                step = Step("renew", copy, {"holder": hold["holder"], "took_us": took_us})
                by_home[self._home_of(copy)].append(step)
        for number, steps in by_home.items():
            for start in range(0, len(steps), CALL_LEASES):
                if self._shards.is_up(number):
                    with self._shards.trying(number) as home:
                        self._shards.post(number, visit(home, steps[start:][:CALL_LEASES]).letters)

    def _home_of(self, copy: str) -> int:
        return self._shards.broker.home_of(copy).number

    def _later(self, step: Step) -> None:
        self._releases[self._home_of(step.copy)].append(step)

    def _ask(self, step: str, copy: str, request: dict[str, Any], **more: object) -> list[Any]:
        fields = {key: request[key] for key in _REQUEST}
        fields["tokens"] = dict(request.get("tokens") or ()).get(resource_of(copy), 0)
        if self._shards.is_up(number := self._home_of(copy)):
            with self._shards.trying(number) as home:
                letters, (state, *rest) = visit(home, [Step(step, copy, fields | more)])
                self._shards.post(number, letters)
                return [state.decode(), *rest]
        return [_UNHEARD]

    def _wait_at(self, closed: str, state: str, request: dict[str, Any]) -> dict[str, Any]:
        """After two turns in vain, it keeps its room at the copies before the closed one."""
        copies = request["copies"]
        keeps = request["misses"] >= _KEEPS_AFTER and state == "waits"
        for copy in copies[copies.index(closed) if keeps else 0 :]:
            if copy != closed:
                self._later(Step("decline", copy, {"strand": request["strand"]}))
        return {"at": closed, "is_held": state == "held", "is_unheard": state == _UNHEARD}
