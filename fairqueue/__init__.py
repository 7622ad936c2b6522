"""Fair scheduling, bounded queues and overload control for Celery on Redis."""

from fairqueue._app import FairQueue
from fairqueue._errors import (
    CostTooHigh,
    Overloaded,
    PolicyError,
    Pushback,
    QueueFull,
    QuotaExceeded,
    RateLimited,
    Refused,
)
from fairqueue._policy.model import Policy

__all__ = [
    "CostTooHigh",
    "FairQueue",
    "Overloaded",
    "Policy",
    "PolicyError",
    "Pushback",
    "QueueFull",
    "QuotaExceeded",
    "RateLimited",
    "Refused",
]
