"""`retry_budget`: retries are allowed up to a share of the task's recent successes."""

from __future__ import annotations

import functools
import logging
from typing import Any

from redis import RedisError

from fairqueue._broker import limits
from fairqueue._broker.broker import Broker
from fairqueue._hooks.hook import Method
from fairqueue._hooks.worker import wrap_retry

logger = logging.getLogger("fairqueue")


def limit_retries(broker: Broker, task: Any, ratio: float) -> None:
    def budgeted(
        retry: Method,
        args: Any = None,
        kwargs: Any = None,
        exc: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        request = task.request
        most = options.get("max_retries", task.max_retries)
        is_real = not (request.called_directly or request.is_eager)
        if (
            is_real
            and (most is None or request.retries < most)
            and not _may_retry(broker, task, ratio)
        ):
            message = f"{task.name}[{request.id}] is not retried: its retry_budget is spent"
            logger.warning("%s", message)
            raise exc or task.MaxRetriesExceededError(message)
        return retry(args, kwargs, exc, *rest, **options)

    wrap_retry(task, lambda retry: functools.partial(budgeted, retry))


def _may_retry(broker: Broker, task: Any, ratio: float) -> bool:
    try:
        return limits.spend_retry(broker, task.name, ratio)
    except (RedisError, OSError):
        return True  # Redis is down. Celery will find that too, when it publishes the retry.
