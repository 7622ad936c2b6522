"""Fair scheduling, bounded queues and overload control for Celery on Redis."""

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

__all__ = [
    "CostTooHigh",
    "Overloaded",
    "PolicyError",
    "Pushback",
    "QueueFull",
    "QuotaExceeded",
    "RateLimited",
    "Refused",
]
