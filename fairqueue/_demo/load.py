"""The demo's load: who sends what, and when."""

from __future__ import annotations

from typing import NamedTuple

SLOTS, TASK_S = 4, 0.1


class Tenant(NamedTuple):
    name: str
    weight: int
    tasks: int
    # The gap between its tasks, or 0 for all at once.
    every_s: float = 0


# Each begins when those before it have sent everything.
TENANTS = (Tenant("noisy", 1, 300), Tenant("pro", 3, 120), Tenant("quiet", 1, 12, every_s=0.3))
POLICY = {"tenants": {tenant.name: {"weight": tenant.weight} for tenant in TENANTS}}
TOTAL = sum(tenant.tasks for tenant in TENANTS)
