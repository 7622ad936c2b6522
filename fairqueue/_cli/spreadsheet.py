"""Users' text as a CSV field that a spreadsheet neither runs nor converts.

Such text gets an apostrophe in front, as OWASP advises for formulas. Quotes alone do not help,
since a spreadsheet removes them before it guesses the type.
"""

from __future__ import annotations

import re

# These come back as they went in. Excel writes a number of 12 digits with an exponent.
_ORDINARY = re.compile(r"0|[1-9][0-9]{0,10}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_CALENDAR_WORD = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|(nov|dec)(ember)?|(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?)"
)
# The letters that a date, a time or a number may have.
_LETTERS_OF_A_VALUE = re.compile(
    rf"{_CALENDAR_WORD}|(?<=\d)(st|nd|rd|th|t(?=\d)|[年月日])|([ap]m?|z)\s*$|e(?=[-+]?\d+\W*$)",
    re.I,
)
_STARTS_AS_A_VALUE = re.compile(rf"\d|{_CALENDAR_WORD}.*\d", re.I | re.DOTALL)
_NEEDS_NO_QUOTES = re.compile(r"[\w.@:/'-]*")


def _would_change(text: str) -> bool:
    if _ORDINARY.fullmatch(text):
        return False
    # A formula, a sign, a currency or a space that is trimmed. An apostrophe gets another too,
    # so that a reader can always remove the first.
    if not re.match(r"\w", text) or text.strip().lower() in ("true", "false"):
        return True
    if not _STARTS_AS_A_VALUE.match(text):
        return False
    return not re.search(r"[^\W\d]", _LETTERS_OF_A_VALUE.sub("", text))


def text_field(text: str) -> str:
    """It is quoted more often than CSV asks, since some programs also split at ; or a tab."""
    if _would_change(text):
        text = f"'{text}"
    if _NEEDS_NO_QUOTES.fullmatch(text):
        return text
    return '"{}"'.format(text.replace('"', '""'))
