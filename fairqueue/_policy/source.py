"""Where the policy comes from: a dict, a `Policy`, or a file that is reread when it changes."""

from __future__ import annotations

import json
import logging
import os
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fairqueue._errors import PolicyError
from fairqueue._policy.model import Policy

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PolicyLike = Policy | Mapping[str, Any] | str | os.PathLike[str] | None

logger = logging.getLogger("fairqueue")
_RECHECK_S = 0.25


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    # Text that was copied from a web page has no-break spaces, which look like any other.
    return re.sub(r"(?m)^[\w \t\xa0-]*=[ \t\xa0]*", lambda key: key[0].replace("\xa0", " "), text)


def _named(origin: object, keys: Mapping[str, Any]) -> Policy:
    try:
        return Policy(**{str(key): value for key, value in keys.items()})
    except PolicyError as error:
        lines = (f"{origin}: {line}" for line in str(error).splitlines())
        raise PolicyError("\n".join(lines)) from None


def read_policy(path: Path) -> Policy:
    try:
        keys = tomllib.loads(_read_text(path))
    except OSError as error:
        raise PolicyError(f"{path}: cannot read the policy: {error.strerror}") from None
    except UnicodeError as error:
        raise PolicyError(f"{path}: save the file as UTF-8 ({error})") from None
    except tomllib.TOMLDecodeError as error:
        raise PolicyError(
            f"{path}: this is not valid TOML: {error}. Text needs straight quotes, as in "
            'rate = "100/s", and a key or a table may appear only once'
        ) from None
    return _named(path, keys)


class PolicySource:
    """The policy in force. After a bad edit of the file, that stays the last good one."""

    def __init__(self, given: PolicyLike) -> None:
        self._path: Path | None = None
        self._recheck_at = 0.0
        if isinstance(given, str | os.PathLike):
            self._path = Path(given).absolute()
            self._read = self._seen = self._stamp()
            self._policy = read_policy(self._path)
        elif isinstance(given, Policy):
            self._policy = given
        elif given is None or isinstance(given, Mapping):
            self._policy = _named("the policy", given or {})
        else:
            raise PolicyError(
                f"a policy is a TOML file's path, a dict or a Policy, not {type(given).__name__}"
            )

    def current(self) -> Policy:
        if self._path and time.monotonic() >= self._recheck_at:
            self._recheck_at = time.monotonic() + _RECHECK_S
            self._reload(self._path)
        return self._policy

    def _stamp(self) -> tuple[int, int, int] | None:
        assert self._path
        try:
            stat = self._path.stat()
        except OSError:
            return None
        return stat.st_mtime_ns, stat.st_size, stat.st_ino

    def _reload(self, path: Path) -> None:
        stamp, before = self._stamp(), self._seen
        self._seen = stamp
        if stamp == self._read:
            return
        # An editor empties the file before it writes, and an empty file is a valid policy.
        if stamp != before and (not stamp or not stamp[1]):
            return
        policy: Policy | PolicyError
        try:
            policy = read_policy(path)
        except PolicyError as error:
            policy = error
        if self._stamp() != stamp:
            return  # It was being written, so this may be a part of it.
        self._read = stamp
        if isinstance(policy, PolicyError):
            logger.error("The policy was not reloaded; the last good one stays. %s", policy)
        elif policy._fingerprint != self._policy._fingerprint:
            self._policy = policy
            logger.info("Reloaded the policy from %s", path)
