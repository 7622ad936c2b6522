"""Fair scheduling, bounded queues and overload control for Celery."""

from fairqueue._app import FairQueue
from fairqueue._broker.listing import TaskInfo
from fairqueue._broker.usage import QuotaUsage, RateUsage, Usage, UsageTotals
from fairqueue._celery.current import Current
from fairqueue._celery.flow import Use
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
from fairqueue._limits.slots import Slot
from fairqueue._policy.model import Policy
from fairqueue.monitoring._single_task import FoundTask
from fairqueue.monitoring._why import Reason

__all__ = [
    "CostTooHigh",
    "Current",
    "FairQueue",
    "FoundTask",
    "Overloaded",
    "Policy",
    "PolicyError",
    "Pushback",
    "QueueFull",
    "QuotaExceeded",
    "QuotaUsage",
    "RateLimited",
    "RateUsage",
    "Reason",
    "Refused",
    "Slot",
    "TaskInfo",
    "Usage",
    "UsageTotals",
    "Use",
]
