"""What the end of a call means to the resources that it held."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import pkgutil
from collections.abc import Iterator, Sequence
from functools import lru_cache

from celery.exceptions import Retry, SoftTimeLimitExceeded

from fairqueue._broker.leasing import Outcome
from fairqueue._broker.names import escape
from fairqueue._broker.rules import ms
from fairqueue._errors import Pushback
from fairqueue._policy.model import MOST_PUSHBACK_S, BreakerPolicy, Policy

logger = logging.getLogger("fairqueue")
_DEFAULT_PAUSE_S = 1.0
_LEAST_UNIX_TIME = 1e9
_TIMEOUTS = (
    TimeoutError,
    asyncio.TimeoutError,
    concurrent.futures.TimeoutError,
    SoftTimeLimitExceeded,
)


def outcome_of(error: BaseException | None) -> Outcome:
    if error is None:
        return "succeeded"
    if isinstance(error, Pushback):
        return "pushback"
    # HTTP clients have timeout classes of their own, which share nothing but the word.
    if isinstance(error, _TIMEOUTS) or any("Timeout" in c.__name__ for c in type(error).__mro__):
        return "timed_out"
    return "failed" if isinstance(error, Exception) else "ignored"


@lru_cache(maxsize=256)
def _imported(name: str) -> object:
    """A library often offers a class under a shorter name than the class's own."""
    with contextlib.suppress(Exception):
        return pkgutil.resolve_name(name if "." in name else f"builtins.{name}")
    return None


def _is_named(kind: type, name: str) -> bool:
    full_name = f"{kind.__module__}.{kind.__qualname__}"
    return name in (kind.__name__, full_name) or kind is _imported(name)


def _counted_errors(policy: Policy, resource: str) -> Sequence[str] | None:
    breaker = getattr(policy.resources.get(resource), "breaker", None)
    return breaker.errors if isinstance(breaker, BreakerPolicy) else None


def _is_spared(error: BaseException, names: Sequence[str] | None) -> bool:
    cause = error.exc if isinstance(error, Retry) and error.exc else error
    kinds = type(cause).__mro__
    return names is not None and not any(_is_named(k, name) for k in kinds for name in names)


def _pause_of(error: Pushback) -> float:
    return _DEFAULT_PAUSE_S if error.retry_after is None else error.retry_after


def log_pushback(task: str, error: Pushback, resources: Sequence[str], policy: Policy) -> None:
    """Celery itself says only "ignored". A key may be sensitive, and is left out."""
    names = [error.resource] if error.resource in resources else resources
    where = " and ".join(f"resource {name!r}" for name in names if name in policy.resources)
    logger.info(
        "Task %s pushed back, asking %s to wait %gs", task, where or "only itself", _pause_of(error)
    )


def _pushback_words(error: Pushback, resources: Sequence[str], policy: Policy) -> list[str]:
    pause_s = _pause_of(error)
    named = [name for name in resources if name == error.resource]
    if error.resource and not named:
        logger.warning("A Pushback names %r, which is not held, so it acts on all", error.resource)
    caps = (policy.resources[n].max_pushback for n in named or resources if n in policy.resources)
    if pause_s > (cap_s := min(caps, default=MOST_PUSHBACK_S)):
        is_unix_time = pause_s >= _LEAST_UNIX_TIME and not error._is_from_date
        hint = ". It takes seconds or an HTTP date, and not a Unix time" if is_unix_time else ""
        logger.warning(
            "A Pushback of %.0fs is capped at max_pushback (%gs)%s", pause_s, cap_s, hint
        )
    return [str(ms(min(pause_s, 1e10))), *(f"!{escape(name)}" for name in named)]


def detail_of(error: BaseException | None, resources: Sequence[str], policy: Policy) -> str:
    """An ending's detail, as `lua/resources/holding.lua` reads it."""
    if error is None:
        return ""
    words = _pushback_words(error, resources, policy) if isinstance(error, Pushback) else [""]
    spared = (name for name in resources if _is_spared(error, _counted_errors(policy, name)))
    return " ".join([*words, *(f"-{escape(name)}" for name in spared)])


def _with_subclasses(kind: type[BaseException]) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def warn_of_unknown_errors(policy: Policy) -> None:
    """For a worker that has imported its tasks. A misspelt name would keep a breaker closed."""
    for resource in policy.resources:
        for name in _counted_errors(policy, resource) or ():
            _imported(name)
            if not any(_is_named(kind, name) for kind in _with_subclasses(BaseException)):
                logger.warning(
                    "resources.%s.breaker.errors: no exception class is named %r", resource, name
                )
