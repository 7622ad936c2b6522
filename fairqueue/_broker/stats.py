"""What `fq.stats()` returns. Times are seconds."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict

# The figures named `recent_` cover this minute and the four before it.
RECENT_MINUTES = 5
# Why a queue is late. The alerts page someone for each of these but "one_tenant".
LateCause = Literal["no_worker", "stalled", "many_tenants", "one_tenant"]


class _Figures(BaseModel):
    model_config = ConfigDict(frozen=True)


class TenantStats(_Figures):
    queued: int
    held: int
    scheduled: int
    running: int
    oldest_age: float
    weight: float
    held_by: Literal["pause", "rate"] | None
    held_for: float
    at_max_running: bool
    resources: list[str]
    shed_level: int
    recent_served: int
    recent_seconds: float
    recent_refused: int


class Histogram(_Figures):
    # Cumulative counts by upper bound; the last bound is "+Inf".
    buckets: dict[str, int]
    sum: float


class Totals(_Figures):
    """Counts since the queue's first task. They balance:

    accepted = queued + scheduled + running + finished + expired + revoked + dead + ejected
    """

    accepted: int
    finished: dict[str, int]
    expired: int
    revoked: int
    dead: int
    ejected: int
    redelivered: int
    evicted: int
    refused: dict[str, int]
    would_refuse: dict[str, int]
    worker_seconds: float
    wait: Histogram
    run: Histogram


class QueueStats(_Figures):
    queued: int
    held: int
    scheduled: int
    running: int
    queued_bytes: int
    oldest_age: float
    oldest_tenant: str | None
    alert_age: float
    late: LateCause | None
    late_tenants: int
    # How long work has waited with no task starting.
    stalled_for: float
    waiting_tenants: int
    tenant_count: int
    workers: int
    slots: int
    paused: bool
    patient: bool
    shed_level: int
    unreported: int
    recent_served: int
    recent_seconds: float
    recent_refused: int
    totals: Totals
    tenants: dict[str, TenantStats]


class ResourceStats(_Figures):
    limit: int | None
    in_use: int
    waiting_callers: int
    rate: float | None
    pushed_back_for: float
    breaker: Literal["closed", "open", "half_open"]


class WorkerStats(_Figures):
    hostname: str
    slots: int
    queues: list[str]
    policy: str


class Stats(_Figures):
    queues: dict[str, QueueStats]
    resources: dict[str, ResourceStats]
    workers: list[WorkerStats]
    dead: int
    # Who runs which policy, by its fingerprint. More than one key means that they disagree.
    policies: dict[str, list[str]]
