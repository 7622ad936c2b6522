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
    """`call/keys.lua` has them all."""

    def __init__(self, global_prefix: str = "") -> None:
        self.global_prefix = global_prefix
        self.shared = shared = f"{global_prefix}{{fq}}:"
        self._own = own = f"{shared}2:"
        self.meta = f"{shared}meta"
        self.workers = f"{shared}workers"
        self.overrides = f"{shared}overrides"
        self.paused = f"{shared}paused"
        self.dead = f"{shared}dead"
        self.dead_times = f"{shared}dead-times"
        self.queues = f"{own}queues"
        self.rules_by_policy = f"{own}rules-by-policy"

    def rules(self, digest: str) -> str:
        return f"{self._own}rules:{digest}"

    def queue(self, name: str, *parts: str) -> str:
        return ":".join((f"{self._own}q", escape(name), *parts))

    def subscription_wake(self, subscription_id: str) -> str:
        return f"{self._own}sub:{subscription_id}:wake"

    def resource(self, name: str, *parts: str) -> str:
        return ":".join((f"{self._own}r", escape(name), *parts))

    def run(self, run_id: str, *parts: str) -> str:
        return ":".join((f"{self.shared}batch", escape_once(run_id), *parts))

    def inbox(self, process: str) -> str:
        return f"{self.shared}inbox:{process}"

    def trace(self, born: str) -> str:
        return f"{self.shared}trace:{born}"
