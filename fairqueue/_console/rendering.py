"""The templates, and the few files that the pages load."""

from __future__ import annotations

import hashlib
from importlib import resources
from typing import NamedTuple

import jinja2

from fairqueue._console import words
from fairqueue._console.store import ROWS
from fairqueue._console.visit import url
from fairqueue.monitoring._lateness import lacks_worker
from fairqueue.monitoring._words import counted, span

_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class Asset(NamedTuple):
    content: bytes
    mimetype: str
    version: str


def _read_assets() -> dict[str, Asset]:
    found = {}
    for file in (resources.files(__package__) / "static").iterdir():
        if mimetype := _TYPES.get(file.name.rpartition(".")[2]):
            content = file.read_bytes()
            found[file.name] = Asset(content, mimetype, hashlib.sha256(content).hexdigest()[:12])
    return found


ASSETS = _read_assets()
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=words.as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals.update(
    url=url, asset=lambda name: f"static/{name}?v={ASSETS[name].version}", ROWS=ROWS
)
TEMPLATES.filters.update(
    counted=counted,
    moment=words.moment,
    number=words.number,
    ordinal=words.ordinal,
    percent=words.percent,
    prose=words.prose,
    sentence=words.sentence,
    setting=words.setting,
    span=span,
    tone=words.tone,
    with_edges=words.with_edges,
)
TEMPLATES.tests.update(secret=words.has_password, without_worker=lacks_worker)


def compile_templates() -> None:
    """Or each is compiled by the first request that needs it."""
    for name in TEMPLATES.list_templates():
        TEMPLATES.get_template(name)
