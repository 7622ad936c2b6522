"""What a simulation finds, as `--json` prints it. Times are seconds."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel


class Waits(BaseModel):
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class Figures(BaseModel):
    tasks: int
    ran: int
    refused: int
    refused_by: dict[str, int]
    expired: int
    # The tasks that waited longer than their tenant's `alert_age`, or else their queue's.
    past_alert_age: int
    # The waits of the tasks that ran, or None if none did.
    wait: Waits | None
    worker_seconds: float
    share: float
    # The share of worker time while two or more tenants had tasks waiting; None if they never did.
    contended_share: float | None


class Idle(BaseModel):
    """The time of free slots for which a task was waiting, each task counting for one slot."""

    slot_seconds: float
    # Of all slot time, until the last task is over.
    share: float


class Change(BaseModel):
    """One tenant, or several, under a policy without its kept slots and with them."""

    kind: Literal["tenant", "plan", "others"]
    name: str | None
    tenants: int
    before: Figures
    after: Figures


class KeptSlots(BaseModel):
    """What a policy's kept slots change, against the same policy with none."""

    slots: int
    idle_before: Idle
    makespan_before: float
    # Each plan and tenant that has a reservation, and then all other tenants.
    groups: list[Change]
    # The greatest change first. Tasks that did not run count before the mean wait does.
    gained: list[Change]
    worse_off: list[Change]


class Member(BaseModel):
    tenant: str
    # None for a tenant's tasks that name no member.
    member: str | None
    figures: Figures


class Members(BaseModel):
    """For the tenants that have members. Their tasks that name none count as one member."""

    count: int
    tenants: int
    # "busiest" is the member with the most work in each tenant, and "others" are their colleagues.
    groups: dict[str, Figures]
    # The few with the most work.
    top: list[Member]
    # For how many the mean wait is shorter than under FIFO, and longer.
    wait_falls: int
    wait_rises: int


class Run(BaseModel):
    name: str
    slots: int
    makespan: float
    utilization: float
    idle: Idle
    groups: dict[str, Figures]
    tenants: dict[str, Figures]
    kept: KeptSlots | None = None
    members: Members | None = None


class Simulation(BaseModel):
    tasks: int
    span: float
    # The fewest tenants that bring half of the work. The others are light.
    heavy_tenants: list[str]
    # FIFO, and then each policy.
    runs: list[Run]
