"""Where the policy comes from: a dict, a `Policy`, or a file that is reread when it changes."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from fairqueue._errors import PolicyError
from fairqueue._policy.background import compute
from fairqueue._policy.model import Policy
from fairqueue._process import PerProcess

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PolicyLike = Policy | Mapping[str, Any] | str | os.PathLike[str] | None

logger = logging.getLogger("fairqueue")
_RECHECK_S = 0.25
# A larger file takes too long to read inside a caller's call, so a thread of its own reads it.
_LARGE_BYTES = 32 * 1024
_tolerates_errors = ContextVar("tolerates_errors", default=False)


class _Stamp(NamedTuple):
    """Changes whenever the file does."""

    modified_ns: int
    size: int
    inode: int


def _stamp(path: Path) -> _Stamp | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return _Stamp(stat.st_mtime_ns, stat.st_size, stat.st_ino)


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


def _read_large(path: Path) -> Policy:
    policy = read_policy(path)
    _ = policy._fingerprint  # It is slow to work out, and is kept.
    return policy


class Listener(Protocol):
    """Hears of each edit of the file, on whichever thread read it."""

    def check(self, old: Policy, new: Policy) -> None:
        """Raises `PolicyError` to reject the edit."""

    def prepare(self, new: Policy) -> None:
        """Does the slow work that the first use of a large policy would otherwise do."""

    def changed(self, old: Policy, new: Policy) -> None:
        """Runs once `new` is in force."""


@contextlib.contextmanager
def tolerating_errors() -> Iterator[None]:
    """A `PolicySource` that is made inside this keeps its file's error, and does not raise it.

    It is for commands that only read, which are most needed when something is broken.
    """
    token = _tolerates_errors.set(True)
    try:
        yield
    finally:
        _tolerates_errors.reset(token)


class PolicySource:
    """The policy in force. After a bad edit of the file, that stays the last good one.

    Any thread may call `current`. Only the one that holds `_reloading` changes the other fields.
    """

    def __init__(self, given: PolicyLike) -> None:
        self.path: Path | None = None
        self.is_tolerant = _tolerates_errors.get()
        # Why the file has never been read. Only a tolerant source can have this.
        self.error: PolicyError | None = None
        self.listener: Listener | None = None
        self._recheck_at = 0.0
        self._reloading = PerProcess(threading.Lock)
        if isinstance(given, str | os.PathLike):
            self.path = Path(given).absolute()
            self._read = self._seen = _stamp(self.path)
            try:
                self._policy = read_policy(self.path)
            except PolicyError as error:
                if not self.is_tolerant:
                    raise
                self._policy, self.error = Policy(), error
        elif isinstance(given, Policy):
            self._policy = given
        elif given is None or isinstance(given, Mapping):
            self._policy = _named("the policy", given or {})
        else:
            raise PolicyError(
                f"a policy is a TOML file's path, a dict or a Policy, not {type(given).__name__}"
            )

    def current(self) -> Policy:
        if self.path and time.monotonic() >= self._recheck_at:
            self._recheck_at = time.monotonic() + _RECHECK_S
            self._look_for_edit(self.path)
        return self._policy

    def use_until_mended(self, policy: Policy) -> None:
        """Stands in for a broken file."""
        self._policy = policy

    def _look_for_edit(self, path: Path) -> None:
        lock = self._reloading.get()
        if not lock.acquire(blocking=False):
            return
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(lock.release)
            stamp, before = _stamp(path), self._seen
            self._seen = stamp
            if stamp == self._read:
                return
            size = stamp.size if stamp else 0
            # An editor empties the file before it writes, and an empty file is a valid policy.
            if stamp != before and not size:
                return
            if size <= _LARGE_BYTES:
                self._reload(path, stamp, in_background=False)
                return

            def reload_and_release() -> None:
                try:
                    self._reload(path, stamp, in_background=True)
                finally:
                    lock.release()

            threading.Thread(
                target=reload_and_release, name="fairqueue-policy", daemon=True
            ).start()
            cleanup.pop_all()

    def _reload(self, path: Path, stamp: _Stamp | None, *, in_background: bool) -> None:
        old = self._policy
        try:
            new = compute(lambda: _read_large(path)) if in_background else read_policy(path)
            if _stamp(path) != stamp:
                return  # It was being written, so this may be a part of it.
            is_changed = new._fingerprint != old._fingerprint
            if is_changed and self.listener:
                self.listener.check(old, new)
                if in_background:
                    self.listener.prepare(new)
        except PolicyError as error:
            if _stamp(path) == stamp:
                self._read = stamp
                logger.error("The policy was not reloaded; the last good one stays. %s", error)
            return
        if is_changed:
            self._policy = new
        self._read, self.error = stamp, None
        if is_changed:
            logger.info("Reloaded the policy from %s", path)
            if self.listener:
                self.listener.changed(old, new)
