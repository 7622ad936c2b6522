"""The changes that the console offers. Each goes through a public call, and into the log."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from werkzeug.exceptions import BadRequest

from fairqueue._broker import admin, changes, resources
from fairqueue._broker.names import Copy
from fairqueue._console import words
from fairqueue._console.changing import settings, work
from fairqueue._console.changing.change import BadForm, Change, Outcome, Question
from fairqueue._console.visit import Redirect, View, Visit, url
from fairqueue._errors import PolicyError
from fairqueue._policy.model import ResourceOverride, TenantPolicy
from fairqueue.monitoring._obstacles import name_of
from fairqueue.monitoring._words import counted, without_passwords

CHANGES = settings.CHANGES | work.CHANGES


def ask(visit: Visit, back: str) -> View | Redirect:
    """The answer to a GET, which changes nothing."""
    if not (question := CHANGES[visit.page].ask):
        return Redirect(back)
    return View("confirm.html", {"question": question(visit), "back": back}, is_live=False)


def make(visit: Visit) -> Outcome:
    if visit.store.fq._is_eager():
        raise BadRequest("The app has task_always_eager, so its calls change nothing in Redis.")
    outcome = CHANGES[visit.page].make(visit)
    if outcome.is_done:
        changes.note(visit.store.broker, visit.viewer.name, without_passwords(outcome.message))
    return outcome
