"""Finds the table in an exported file: its separator, its header and its rows."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from bs4 import UnicodeDammit

REQUIRED = ("arrival", "tenant", "duration")
HEADER = "arrival_s,tenant,duration_s"
_UNITS_S = {
    word: Decimal(seconds)
    for seconds, words in {
        "1": "s sec secs seconds time",
        "0.001": "ms millis milliseconds",
        "60": "min minutes",
    }.items()
    for word in ("", *words.split())
    if word or seconds == "1"
}
# Each name that a column may have, with its field and its unit. An earlier name wins.
_NAMES = {
    stem + unit: (field, unit_s)
    for field, stems in {
        "arrival": "arrival timestamp",
        "duration": "duration runtime",
        "deadline": "deadline",
    }.items()
    for stem in stems.split()
    for unit, unit_s in _UNITS_S.items()
} | {
    name: (name.removesuffix("id"), Decimal(1)) for name in ("tenant", "tenantid", "cost", "queue")
}
_SEARCHED_LINES = 100


class TraceError(ValueError):
    """The file is not a trace. The message says where, and why."""


class Sheet(NamedTuple):
    separator: str
    # By field: the column's name in the file, and the seconds in one of its units.
    columns: dict[str, tuple[str, Decimal]]
    # Each row's line number, and its cells by field.
    rows: list[tuple[int, dict[str, str]]]


def _decode(data: bytes) -> str:
    # The candidates are named, since a guess from statistics misreads short files.
    encodings = [json.detect_encoding(data), "cp1252", "latin-1"]
    text = UnicodeDammit(data, user_encodings=encodings).unicode_markup or ""
    if "\0" in text:
        raise TraceError("this is not a text file; unpack it, or save it as CSV")
    return text.replace("\ufeff", "").rstrip("\x1a")


def _split(lines: list[str], separator: str, skipped: int = 0) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), skipped + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise TraceError(f"line {line}: {error}; look for a quote that is not closed") from None


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _places(cells: list[str]) -> dict[str, int]:
    keys = [_key(cell) for cell in cells]
    return {
        field: keys.index(name) for name, (field, _) in reversed(_NAMES.items()) if name in keys
    }


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    nearest: dict[str, int] = {}
    for number, line in enumerate(lines[:_SEARCHED_LINES], 1):
        for separator in ",;\t| ":
            cells = next(_split([line], separator, number - 1))[1]
            places = _places(cells)
            # A title that names the columns in words is no header.
            is_prose = separator == " " and any(cell and _key(cell) not in _NAMES for cell in cells)
            if places.keys() >= set(REQUIRED) and not (is_prose or line.startswith("# ")):
                return number, separator, cells
            if not is_prose:
                nearest = max(nearest, places, key=len)
    missing = [name for name in HEADER.split(",") if name.removesuffix("_s") not in nearest]
    raise TraceError(
        f"no column is named {' or '.join(missing)}; a trace starts with the header {HEADER}"
    )


def read_sheet(data: bytes) -> Sheet:
    lines = io.StringIO(_decode(data), newline=None).readlines()
    header_line, separator, header = _find_header(lines)
    places = _places(header)
    for name in (header[place] for place in places.values()):
        if [_key(other) for other in header].count(_key(name)) > 1:
            raise TraceError(f"line {header_line}: two columns are named {name}")
    width, rows = max(place for place, name in enumerate(header) if name) + 1, []
    needed = max(places[field] for field in REQUIRED) + 1
    for line, cells in _split(lines[header_line:], separator, header_line):
        is_rule = not "".join(cells).strip("-=+:")
        is_comment = not is_rule and cells[0].startswith("#") and not any(cells[needed - 1 :])
        if is_rule or is_comment or cells == header:
            continue
        if any(cells[width:]) or len(cells) < needed:
            hint = "; a decimal comma needs quotes here" if len(cells) > width else ""
            raise TraceError(
                f"line {line}: the header has {width} columns, and this row has {len(cells)}"
                + (hint if separator == "," else "")
            )
        rows.append((line, {f: cells[at] if at < len(cells) else "" for f, at in places.items()}))
    columns = {f: (header[at], _NAMES[_key(header[at])][1]) for f, at in places.items()}
    return Sheet(separator, columns, rows)
