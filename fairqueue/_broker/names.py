"""Names as they stand in Redis, and the keys that Python reads."""

from __future__ import annotations

import re
from functools import lru_cache
from urllib.parse import unquote

_UNSAFE = re.compile(r"[^A-Za-z0-9_.@-]")


def _percent(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))


def escape_once(name: str) -> str:
    """The name with no space, separator, brace or glob character, so Lua can split on those."""
    return _UNSAFE.sub(_percent, name)


escape = lru_cache(maxsize=4096)(escape_once)


def unescape(name: str | bytes) -> str:
    text = name if isinstance(name, str) else name.decode()
    return unquote(text, errors="surrogatepass") if "%" in text else text


def resource_set(resource: str | None, rate_limited_task: str | None = None) -> str:
    """What a task needs in order to start: its resource, and its own fleet-wide `rate_limit`."""
    parts = [escape(resource)] if resource else []
    if rate_limited_task:
        parts.append(f"~{escape(rate_limited_task)}")
    return "+".join(parts)


class Keys:
    def __init__(self, global_prefix: str = "") -> None:
        self.global_prefix = global_prefix
        self._prefix = prefix = f"{global_prefix}{{fq}}:"
        self.meta = f"{prefix}meta"
        self.queues = f"{prefix}queues"
        self.workers = f"{prefix}workers"
        self.overrides = f"{prefix}overrides"
        self.paused = f"{prefix}paused"
        self.dead = f"{prefix}dead"
        self.dead_times = f"{prefix}dead-times"

    def rules(self, *parts: str) -> str:
        return ":".join((f"{self._prefix}rules", *parts))

    def queue(self, name: str, *parts: str) -> str:
        return ":".join((f"{self._prefix}q", escape(name), *parts))

    def resource(self, name: str, *parts: str) -> str:
        return ":".join((f"{self._prefix}r", escape(name), *parts))

    def batch(self, batch_id: str, *parts: str) -> str:
        return ":".join((f"{self._prefix}batch", escape_once(batch_id), *parts))

    def inbox(self, process: str) -> str:
        return f"{self._prefix}inbox:{process}"
