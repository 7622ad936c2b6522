"""Names as they stand in Redis, and the keys that Python reads."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple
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


def pattern_for(text: str) -> str:
    """A glob that matches at least the escaped names that have `text` in any case.

    It also matches inside an escape, so check each name that it finds.
    """
    letters = (f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in escape_once(text))
    return f"*{''.join(letters)}*" if text.isascii() else "*"


def owner_name(tenant: str, member: str | None) -> str:
    return f"{escape(tenant)}/{escape_once(member)}" if member else escape(tenant)


def parse_owner(name: bytes) -> tuple[str, str | None]:
    """The tenant and the member."""
    tenant, _, member = name.partition(b"/")
    return unescape(tenant), unescape(member) if member else None


def resource_set(resources: Iterable[str], rate_limited_task: str | None = None) -> str:
    """What a task needs in order to start: its resources, and its own fleet-wide `rate_limit`.

    They are sorted, so that no two tasks wait for each other's.
    """
    parts = sorted(map(escape, resources))
    if rate_limited_task:
        parts.append(f"~{escape(rate_limited_task)}")
    return "+".join(parts)


class Copy(NamedTuple):
    """A resource's copy for one key, or its shared copy."""

    resource: str
    key: str | None = None

    @property
    def name(self) -> str:
        return escape(self.resource) + (f"={escape_once(self.key)}" if self.key else "")

    @classmethod
    def parse(cls, name: str | bytes) -> Copy:
        resource, _, key = (name if isinstance(name, str) else name.decode()).partition("=")
        return cls(unescape(resource), unescape(key) or None)


class Keys:
    """`call/keys.lua` has them all."""

    def __init__(self, global_prefix: str = "", tag: str = "fq") -> None:
        self.global_prefix = global_prefix
        self.shared = shared = f"{global_prefix}{{{tag}}}:"
        self._own = own = f"{shared}2:"
        self.meta = f"{shared}meta"
        # What a script declares. While a shard's slot moves, a script with one key would run until
        # it met a key that had moved. With a second that never exists, Redis refuses to start it.
        self.declared = (1, self.meta) if tag == "fq" else (2, self.meta, f"{shared}none")
        self.workers = f"{shared}workers"
        self.overrides = f"{shared}overrides"
        self.paused = f"{shared}paused"
        self.dead = f"{shared}dead"
        self.dead_times = f"{shared}dead-times"
        self.queues = f"{own}queues"
        self.busy = f"{own}busy"
        self.lease_times = f"{own}lease-times"
        self.receipts = f"{own}receipts"
        self.locks = f"{own}locks"
        self.move = f"{own}move"
        self.journal = f"{own}journal"
        self.moved_keys = f"{own}moved-keys"
        self.revoked = f"{own}revoked"
        self.changes = f"{own}changes"
        self.resource_overrides = f"{own}resource-overrides"
        self.rules_by_policy = f"{own}rules-by-policy"

    def interrupt(self, worker_id: str) -> str:
        return f"{self._own}interrupt:{worker_id}"

    def rules(self, digest: str) -> str:
        return f"{self._own}rules:{digest}"

    def queue(self, name: str, *parts: str) -> str:
        return ":".join((f"{self._own}q", escape(name), *parts))

    def usage(self, month: int, *escaped_tenant: str) -> str:
        return ":".join((f"{self._own}usage:{month}", *escaped_tenant))

    def copied(self, store_id: str) -> str:
        return f"{self._own}copied:{store_id}"

    def leases(self, worker_id: str) -> str:
        return f"{self._own}leases:{worker_id}"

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
