"""The live workers, with how much each runs."""

from __future__ import annotations

import itertools
import json
from typing import Any, NamedTuple

from fairqueue._broker.asking import Survey
from fairqueue._broker.broker import Broker
from fairqueue._broker.records import scored


class Worker(NamedTuple):
    hostname: str
    slots: int
    running: int
    queues: list[str]
    policy: str


def live(survey: Survey) -> list[dict[str, Any]]:
    """What each last said of itself, to any shard."""

    def listed(shard: Broker) -> list[tuple[float, bytes]]:
        now_ms, infos = shard.read(("ZRANGE", shard.keys.workers, 0, -1, "WITHSCORES"))
        return [row for row in scored(infos) if row[0] > now_ms]

    until = {text: until_ms for until_ms, text in sorted(itertools.chain(*survey.each(listed)))}
    infos = ((text, json.loads(text)) for text in sorted(until, key=until.__getitem__))
    return list({info.get("worker_id", text): info for text, info in infos}.values())


def read(broker: Broker, start: int, most: int) -> list[Worker]:
    """A page of them, by hostname."""
    survey = Survey(broker)
    page = sorted(live(survey), key=lambda info: info["hostname"])[start : start + most]

    def running(shard: Broker) -> list[int]:
        _, *fields = shard.read(*(("HLEN", shard.keys.leases(it["worker_id"])) for it in page))
        # One field of that hash is the worker's own, and the others are leases.
        return [max(0, count - 1) for count in fields]

    return [
        Worker(it["hostname"], it["slots"], sum(counts), it["queues"], it["policy"])
        for it, *counts in zip(page, *survey.each(running), strict=True)
    ]
