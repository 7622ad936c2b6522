"""The `celery worker` command lines of a fleet: the urgent pool, and one for each patient queue."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Sequence

from fairqueue._errors import PolicyError
from fairqueue._policy.model import Policy

# Options that only the urgent worker gets: its size and queues, and beat, which must run once.
_URGENT_ONLY = ("-c", "--concurrency", "--autoscale", "-Q", "--queues", "-X", "--exclude-queues")
_BEAT = ("-B", "--beat")
_FILES = ("--pidfile", "-S", "--statedb")


def _take(options: Sequence[str], flags: Collection[str]) -> tuple[list[str], list[str]]:
    """The values of these options, in any of the ways to write one, and all the other words."""
    values, rest, words = [], [], iter(options)
    for word in words:
        flag, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        if flag in flags:
            values.append(value or next(words, ""))
        else:
            rest.append(word)
    return values, rest


def role(policy: Policy, queue: str | None) -> str:
    """A worker's own part of its node name, which no other queue's worker has."""
    if queue is None:
        return "urgent"
    safe = re.sub(r"[^A-Za-z0-9_.-]", lambda found: f"+{ord(found[0]):x}+", queue)
    return f"{'patient' if policy._queue(queue).patient else 'urgent'}-{safe}"


def worker_command(
    app_name: str, policy: Policy, queue: str | None, options: Sequence[str]
) -> list[str]:
    """The caller's options come last, and so win."""
    own = ["-n", f"{role(policy, queue)}@%h"]
    if queue is not None:
        own += ["-Q", queue]
        if (settings := policy._queue(queue)).patient:
            own += ["-c", str(settings.concurrency or 1)]
    return [sys.executable, "-m", "celery", "-A", app_name, "worker", *own, *options]


def fleet_commands(
    app_name: str, policy: Policy, app_queues: Sequence[str], options: Sequence[str]
) -> dict[str, list[str]]:
    """Each worker's command line, by its role."""
    if "-D" in options or "--detach" in options:
        raise PolicyError("a fleet stays in the foreground; leave out --detach")
    for path in _take(options, _FILES)[0]:
        if not re.search("%[np]", path):
            raise PolicyError(f"the fleet's workers cannot share {path}; put %n in its name")
    names, options = _take(options, ("-n", "--hostname"))
    shared = [word for word in _take(options, _URGENT_ONLY)[1] if word not in _BEAT]
    patient = [name for name, queue in policy.queues.items() if queue.patient]
    has_urgent = shared != options or not set(app_queues).issubset(patient)
    commands = {}
    for queue in [None, *patient] if has_urgent else patient:
        own, name = options if queue is None else shared, role(policy, queue)
        if names:
            own = [*own, "-n", f"{name}{'.' if '@' in names[-1] else '@'}{names[-1]}"]
        commands[name] = worker_command(app_name, policy, queue, own)
    return commands
