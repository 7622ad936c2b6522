"""Finds the table in an exported file: its separator, its header and its rows."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterator
from typing import NamedTuple

from bs4 import UnicodeDammit

from fairqueue._simulation.columns import REQUIRED, Column, ColumnNames

_SEARCHED_LINES = 100


class TraceError(ValueError):
    """The file is not a trace. The message says where, and why."""


class Sheet(NamedTuple):
    separator: str
    # By field.
    columns: dict[str, Column]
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


def _find_header(lines: list[str], names: ColumnNames) -> tuple[int, str, list[str]]:
    misses: list[list[str]] = []
    for number, line in enumerate(lines[:_SEARCHED_LINES], 1):
        for separator in ",;\t| ":
            cells = next(_split([line], separator, number - 1))[1]
            # A title that names the columns in words is no header.
            is_prose = separator == " " and not all(names.knows(cell) for cell in cells if cell)
            if is_prose or line.startswith("# "):
                continue
            if not names.missing(names.find(cells)):
                return number, separator, cells
            misses.append(cells)
    nearest = max(misses or [[]], key=lambda cells: (len(names.find(cells)), len(cells)))
    raise TraceError(names.explain_missing(nearest))


def read_sheet(data: bytes, names: ColumnNames) -> Sheet:
    lines = io.StringIO(_decode(data), newline=None).readlines()
    header_line, separator, header = _find_header(lines, names)
    columns = names.find(header)
    for column in columns.values():
        if names.is_ambiguous(column.name, header):
            raise TraceError(f"line {header_line}: two columns are named {column.name}")
    places = {field: header.index(column.name) for field, column in columns.items()}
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
    return Sheet(separator, columns, rows)
