"""Copies the results of finished fan-outs, so that `fan_out_result` finds them in either store."""

from __future__ import annotations

import json

from fairqueue._broker import runs
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Argument
from fairqueue._broker.move.jobs import Job, key_names
from fairqueue._broker.names import escape_once, unescape

_CALL_ITEMS, _CALL_BYTES = 500, 2**19


class Results:
    def __init__(self, shard: Broker, target: Broker) -> None:
        self._shard, self._target = shard, target
        self._copied: set[str] = set()

    def copy(self) -> Job:
        for names in key_names(self._shard, "batch:*"):
            for name in names:
                _, run_id, *part = map(unescape, name.split(":"))
                if not part and run_id not in self._copied:
                    yield from self._copy_if_over(run_id)
            yield

    def _copy_if_over(self, run_id: str) -> Job:
        source, home = self._shard.whole, self._target.home_of(run_id)
        # A run expires only once it has ended, and its `then` has been sent.
        lasts_ms = self._shard.read(("PTTL", self._shard.keys.run(run_id)))[1]
        if lasts_ms <= 0 or not (state := runs.read_state(source, run_id)):
            return
        if not runs.read_state(self._target, run_id):
            words: list[Argument] = []
            size = 0
            for index, result in enumerate(runs.read_results(source, run_id, state["total"])):
                words += (index, result) if result else ()
                size += len(result)
                if len(words) == 2 * _CALL_ITEMS or size > _CALL_BYTES:
                    home.run("move_results", escape_once(run_id), lasts_ms, "", *words)
                    words, size = [], 0
                    yield
            counts = {name: state.get(name, 0) for name in ("total", *"oftn")}
            ended = json.dumps(counts | {"done": True, "running": 0, "active": 0, "left": 0})
            home.run("move_results", escape_once(run_id), lasts_ms, ended, *words)
        self._copied.add(run_id)
        yield
