"""Joins the Lua modules into one Functions library, or into one script for `EVALSHA`.

Each file goes in as it is, as the body of a function that `require` calls once.
"""

from __future__ import annotations

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

_HERE = Path(__file__).parent
_REQUIRE = re.compile(r"\brequire\('([\w.]+)'\)")

# How a script meets a full Redis: it writes nothing; it is refused; or it goes ahead, because it
# drains work or carries started work on.
Access = Literal["reads", "adds", "drains"]
_FLAGS: dict[Access, str] = {"reads": "'no-writes'", "adds": "", "drains": "'allow-oom'"}
_READ = (
    "read", "describe", "describe_copies", "inspect", "next_report", "is_accepted", "check_fit",
    "has_rules", "allowance", "find", "list_running", "list_queued", "list_scheduled", "list_dead",
    "list_members", "survey_room",
)  # fmt: skip
_ADD = ("enqueue", "reserve", "upload", "limit", "receive", "move_put", "move_results")
ACCESS: dict[str, Access] = {**dict.fromkeys(_READ, "reads"), **dict.fromkeys(_ADD, "adds")}
NEED_NO_RULES = frozenset((
    "read", "describe", "describe_copies", "inspect", "next_report", "is_accepted", "store_rules",
    "add_figures", "note_change", "sample", "list_running", "list_dead",
))  # fmt: skip

# A library cannot use `string` or `redis.call` while it loads, so modules load on first use.
_LOADER = """\
local sources, loaded = {}, {}
local function require(name)
  local module = loaded[name]
  if not module then
    module = sources[name]()
    loaded[name] = module
  end
  return module
end
local function find_script(name)
  return require('scripts.' .. name)
end
local function run(keys, args)
  return require('call.main').run(find_script, keys[1], args)
end
"""
# A full Redis refuses a plain script whose first write may grow memory, and none after that.
_HARMLESS_WRITE = "redis.call('DEL', KEYS[1] .. ':nothing')\n"


class Script(NamedTuple):
    source: bytes
    sha: bytes


class Library(NamedTuple):
    source: bytes
    functions: dict[Access, bytes]


@cache
def _modules() -> dict[str, str]:
    """By the name that `require` takes: the file's folder and stem."""
    paths = sorted(_HERE.rglob("*.lua"))
    return {f"{path.parent.name}.{path.stem}": path.read_text(encoding="utf-8") for path in paths}


def needed_by(*names: str) -> list[str]:
    """These modules, and all that they require."""
    found = list(names)
    for name in found:
        found += sorted(set(_REQUIRE.findall(_modules()[name])).difference(found))
    return found


def joined(names: list[str]) -> str:
    modules = (f"sources['{name}'] = function()\n{_modules()[name]}end\n" for name in names)
    return _LOADER + "".join(modules)


def _sha(text: str) -> str:
    return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()


@cache
def script(name: str, access: Access) -> Script:
    first = _HARMLESS_WRITE if access == "drains" else ""
    source = f"{joined(needed_by('call.main', f'scripts.{name}'))}{first}return run(KEYS, ARGV)\n"
    return Script(source.encode(), _sha(source).encode())


@cache
def library() -> Library:
    """It is named by its digest, so that two releases can share a server."""
    body = joined(list(_modules()))
    name = f"fairqueue_{_sha(body)[:12]}"
    functions = {access: f"{name}_{access}" for access in _FLAGS}
    registrations = "".join(
        f"redis.register_function{{function_name='{functions[access]}', callback=run, "
        f"flags={{{flags}}}}}\n"
        for access, flags in _FLAGS.items()
    )
    source = f"#!lua name={name}\n{body}{registrations}"
    return Library(source.encode(), {access: text.encode() for access, text in functions.items()})


def script_names() -> list[str]:
    return [name.removeprefix("scripts.") for name in _modules() if name.startswith("scripts.")]
