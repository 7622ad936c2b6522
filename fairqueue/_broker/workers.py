"""The live workers, with how much each runs."""

from __future__ import annotations

import json
from typing import NamedTuple

from fairqueue._broker.broker import Broker


class Worker(NamedTuple):
    hostname: str
    slots: int
    running: int
    queues: list[str]
    policy: str


def read(broker: Broker, start: int, most: int) -> list[Worker]:
    """A page of them, by hostname."""
    now_ms, infos = broker.read(("ZRANGE", broker.keys.workers, 0, -1, "WITHSCORES"))
    rows = zip(infos[::2], map(float, infos[1::2]), strict=True)
    live = (json.loads(info) for info, until_ms in rows if until_ms > now_ms)
    page = sorted(live, key=lambda info: info["hostname"])[start : start + most]
    _, *fields = broker.read(*(("HLEN", broker.keys.leases(it["worker_id"])) for it in page))
    # One field of that hash is the worker's own, and the others are leases.
    return [
        Worker(it["hostname"], it["slots"], max(0, count - 1), it["queues"], it["policy"])
        for it, count in zip(page, fields, strict=True)
    ]
