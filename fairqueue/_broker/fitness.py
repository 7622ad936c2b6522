"""Names the cause when a Redis is too old for fairqueue, or denies it a command."""

from __future__ import annotations

import contextlib
import re

from redis import exceptions

from fairqueue._broker.client import Client

_DENIED = re.compile(r"can't run this command|no permissions|can't access|can't publish", re.I)
_UNKNOWN = re.compile(r"unknown (redis )?command", re.I)
_SCRIPT_LINE = re.compile(r"user_(?:script|function): ?(\d+)")
_COMMAND = re.compile(rb"\bcall\('(\w+)'")
_ACL_ADVICE = "Most often it lacks +time; docs/how-to/beside.md has an ACL line that works."


class UnfitServerError(exceptions.ResponseError):
    """This Redis cannot run fairqueue as it is set up. Waiting will not help."""


def require_version(client: Client) -> None:
    """Asks for a command that came with Redis 6.2, since managed servers may misstate a version."""
    try:
        has_get, has_lmove = client.command("COMMAND", "INFO", "get", "lmove")
    except exceptions.ResponseError:
        return  # It will not say. A script that needs what it lacks names the command.
    if has_get and not has_lmove:
        raise UnfitServerError(
            f"fairqueue needs Redis 6.2 or later, or Valkey. This server{_version_of(client)} "
            "has no LMOVE command"
        )


def _version_of(client: Client) -> str:
    with contextlib.suppress(exceptions.ResponseError):
        if found := re.search(r"redis_version:([\w.]+)", str(client.command("INFO", "server"))):
            return f" is Redis {found[1]}, and"
    return ""


def raise_if_unfit(error: exceptions.ResponseError, source: bytes) -> None:
    """For the error of a script. Before 7.2, Redis gives the script's line and not the command."""
    text = str(error)
    line, command = _SCRIPT_LINE.search(text), "a command"
    if line and (found := _COMMAND.search(b"".join(source.splitlines()[int(line[1]) - 1 :][:1]))):
        command = f"the command {found[1].decode()}"
    if isinstance(error, exceptions.NoPermissionError) or _DENIED.search(text):
        raise UnfitServerError(
            f"Redis denies this user {command} or a key that fairqueue needs. {_ACL_ADVICE} "
            f"Redis said: {text}"
        ) from None
    if _UNKNOWN.search(text):
        raise UnfitServerError(
            f"This Redis lacks {command} that fairqueue needs: it is older than 6.2, or the "
            f"command is renamed or switched off. Redis said: {text}"
        ) from None
