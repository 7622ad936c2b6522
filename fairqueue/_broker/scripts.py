"""Assembles each script from its file and the includes that it names."""

from __future__ import annotations

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

_LUA = Path(__file__).parent / "lua"
_INCLUDE = re.compile(r"^--@include (\w+)$", re.MULTILINE)
_DEFINITION = re.compile(r"^local (?=function (\w+)|([\w, ]+) = )", re.MULTILINE)
_WORD = re.compile(r"--.*|(\w+)")
# Each call makes every closure anew, and Lua searches a list for each local that one captures.
# What follows these includes goes in a function, which captures their names once for all.
_USED_EVERYWHERE = ("base", "rules")


class Script(NamedTuple):
    source: bytes
    sha: bytes


def _collect(path: Path, parts: dict[Path, str]) -> None:
    if path not in parts:
        text = path.read_text(encoding="utf-8")
        for name in _INCLUDE.findall(text):
            _collect(_LUA / "include" / f"{name}.lua", parts)
        parts[path] = text


def script_parts(name: str) -> dict[Path, str]:
    """The text of each file of the script, with every include before what names it."""
    parts: dict[Path, str] = {}
    _collect(_LUA / f"{name}.lua", parts)
    return parts


def _in_a_block(text: str, wanted: set[str]) -> str:
    """The include, with only the names that later files use left in sight.

    Lua allows 200 local names at once, and the fetch has more than that in all.
    """
    shared: list[str] = []

    def share(match: re.Match[str]) -> str:
        names = (match[1] or match[2]).split(", ")
        if wanted.isdisjoint(names):
            return match[0]
        shared.extend(names)
        return ""

    body = _DEFINITION.sub(share, text)
    return f"local {', '.join(shared)} do {body}end" if shared else f"do {body}end"


@cache
def script(name: str) -> Script:
    *includes, (_, rest) = script_parts(name).items()
    wanted = set(_WORD.findall(rest))
    for path, text in reversed(includes):
        if path.stem in _USED_EVERYWHERE:
            rest = f"return (function() {rest} end)()"
        rest = f"{_in_a_block(text, wanted)}\n{rest}"
        wanted.update(_WORD.findall(text))
    source = rest.encode()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())


def script_names() -> list[str]:
    return sorted(path.stem for path in _LUA.glob("*.lua"))
