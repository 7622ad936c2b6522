"""Assembles each script from its file and the includes that it names."""

from __future__ import annotations

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

_LUA = Path(__file__).parent / "lua"
_INCLUDE = re.compile(r"^--@include (\w+)$", re.MULTILINE)


class Script(NamedTuple):
    source: bytes
    sha: bytes


def _collect(path: Path, parts: dict[Path, str]) -> None:
    if path not in parts:
        text = path.read_text(encoding="utf-8")
        for name in _INCLUDE.findall(text):
            _collect(_LUA / "include" / f"{name}.lua", parts)
        parts[path] = text


@cache
def script(name: str) -> Script:
    parts: dict[Path, str] = {}
    _collect(_LUA / f"{name}.lua", parts)
    source = "\n".join(parts.values()).encode()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())


def script_names() -> list[str]:
    return sorted(path.stem for path in _LUA.glob("*.lua"))
