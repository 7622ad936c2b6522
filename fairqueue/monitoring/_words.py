"""Names and figures as text that is safe to print."""

from __future__ import annotations

import re

_PASSWORDS = re.compile(r"(://[^:/@\s]*:)[^\s;]*(?=@)|(password=)[^&;\s]*", re.IGNORECASE)


def printable(text: str) -> str:
    """The text with each control character spelt out, so that a terminal only shows it."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def without_passwords(text: str) -> str:
    return _PASSWORDS.sub(lambda found: f"{found[1] or found[2]}**", text)
