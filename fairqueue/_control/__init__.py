"""Controllers that turn observations into limits. They do no I/O and read no clock."""

from __future__ import annotations

from typing import Literal

from fairqueue._control.aimd import Aimd
from fairqueue._control.base import Controller, Outcome, Sample
from fairqueue._control.codel import CoDel
from fairqueue._control.gradient2 import Gradient2
from fairqueue._control.vegas import Vegas

__all__ = ["CoDel", "Controller", "Kind", "Outcome", "Sample", "make_controller"]

Kind = Literal["aimd", "vegas", "gradient2"]

_KINDS: dict[str, type[Controller]] = {"aimd": Aimd, "vegas": Vegas, "gradient2": Gradient2}


def make_controller(
    kind: Kind, *, limit: int, min_limit: int, max_limit: int, slow_s: float | None = None
) -> Controller:
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"adaptive is one of {', '.join(_KINDS)}, not {kind!r}")
    return _KINDS[kind](limit=limit, min_limit=min_limit, max_limit=max_limit, slow_s=slow_s)
