"""Calls a script as a function of the library where Redis allows that, and else by `EVALSHA`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from redis import exceptions

from fairqueue._broker import fitness
from fairqueue._broker.client import Argument, Client, is_out_of_memory
from fairqueue._broker.scripts import Access, library, script

# Redis 6.2, a managed service or an ACL refuses the command itself, as against one in the script.
_NO_FCALL = re.compile(r"\bfcall\b", re.IGNORECASE)


def call(
    client: Client, name: str, access: Access, words: Sequence[Argument], repeatable: bool
) -> Any:
    """`words` are the number of keys, the keys and the arguments."""
    if client.has_functions:
        function = library().functions[access]
        for is_loaded in (False, True):
            try:
                return client.command(b"FCALL", function, *words, repeatable=repeatable)
            except exceptions.ResponseError as error:
                if "Function not found" in str(error):
                    if is_loaded or not _load(client):
                        break
                elif _NO_FCALL.search(str(error)) and "FQ_" not in str(error):
                    client.has_functions = False
                    break
                else:
                    fitness.raise_if_unfit(error, library().source)
                    raise
    return _evaluate(client, name, access, words, repeatable)


def _load(client: Client) -> bool:
    fitness.require_version(client)
    try:
        client.command(b"FUNCTION", b"LOAD", library().source)
    except exceptions.ResponseError as error:
        if "already exists" in str(error):
            return True
        # A full or busy Redis takes no library now, but may later.
        client.has_functions = is_out_of_memory(error) or str(error).startswith("BUSY")
        return False
    return True


def _evaluate(
    client: Client, name: str, access: Access, words: Sequence[Argument], repeatable: bool
) -> Any:
    source, sha = script(name, access)
    try:
        try:
            return client.command(b"EVALSHA", sha, *words, repeatable=repeatable)
        except exceptions.NoScriptError:
            fitness.require_version(client)
            return client.command(b"EVAL", source, *words, repeatable=repeatable)
    except exceptions.ResponseError as error:
        fitness.raise_if_unfit(error, source)
        raise
