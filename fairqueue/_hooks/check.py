"""Checks at start that the installed Celery has everything that fairqueue hooks."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterable

import celery
import kombu

from fairqueue._errors import PolicyError
from fairqueue._hooks import app, canvas, channel, results, signals, worker
from fairqueue._hooks.hook import Hook

# The newest release, of Celery and of kombu alike, that the tests have passed on.
NEWEST_TESTED = (5, 7)
PRODUCER_HOOKS = [*app.HOOKS, *canvas.HOOKS, *channel.HOOKS, *results.HOOKS, *signals.HOOKS]
# Looking for these imports the pools, which a web process has no use for.
WORKER_HOOKS = worker.HOOKS


def _sets_attribute(owner: type, name: str) -> bool:
    """It reads the class's source, since another library may have replaced the class's methods."""
    try:
        source = inspect.getsource(sys.modules[owner.__module__])
    except TypeError:
        return False  # It is built in, as `object` is.
    except OSError:
        return True  # An app that is shipped without sources cannot be checked.
    # Asking `inspect` for the class would parse the whole module, at every start.
    bodies = re.findall(rf"(?ms)^class {owner.__name__}\b.*?(?=^class |\Z)", source)
    return any(re.search(rf"\bself\.{name}(: .+)? = ", body) for body in bodies)


def _is_present(hook: Hook) -> bool:
    try:
        owner = pkgutil.resolve_name(hook.owner)
    except (ImportError, AttributeError):
        return False
    if hasattr(owner, hook.name):
        return True
    # An attribute that only instances have is set by one of the class's methods.
    classes = owner.__mro__ if inspect.isclass(owner) else ()
    return any(_sets_attribute(one, hook.name) for one in classes)


def require(hooks: Iterable[Hook]) -> None:
    expected = (hook for hook in hooks if celery.VERSION[:2] >= hook.since)
    if missing := [hook.label for hook in expected if not _is_present(hook)]:
        newest = ".".join(map(str, NEWEST_TESTED))
        raise PolicyError(
            f"fairqueue cannot run on Celery {celery.__version__} with kombu {kombu.__version__}, "
            f"which lacks {', '.join(missing)}. Install Celery {newest}, or upgrade fairqueue"
        )


@functools.cache
def check_celery() -> None:
    """Raises for a missing hook, and warns of an untested release. It passes once a process."""
    require(PRODUCER_HOOKS)
    for name, version in (("Celery", celery.VERSION), ("kombu", kombu.VERSION)):
        if version[:2] > NEWEST_TESTED:
            warnings.warn(
                f"{name} {version[0]}.{version[1]} is newer than any that this release of "
                f"fairqueue was tested on ({NEWEST_TESTED[0]}.{NEWEST_TESTED[1]}). Upgrade "
                f"fairqueue, or test your app well",
                RuntimeWarning,
                stacklevel=3,
            )
