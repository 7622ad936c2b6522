"""The rows of a table of settings, which is also the form that overrides them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from fairqueue._console.words import setting


class Setting(NamedTuple):
    key: str
    meaning: str
    value: str
    # The layer that the value is from, if it has one.
    source: str | None
    # The override that the form edits, or "".
    override: str


def given(layer: BaseModel) -> dict[str, Any]:
    return layer.model_dump(mode="json", exclude_none=True)


def settings(model: type[BaseModel], layers: Mapping[str, Mapping[str, Any]]) -> list[Setting]:
    """A row for each of the model's keys. `layers` go from the lowest to the one that is edited."""
    rows, edited = [], list(layers.values())[-1]
    for key, field in model.model_fields.items():
        source = next((name for name in reversed(list(layers)) if key in layers[name]), None)
        value = setting(layers[source][key], key) if source else ""
        rows.append(
            Setting(key, field.description or "", value, source, setting(edited.get(key), key))
        )
    return rows
