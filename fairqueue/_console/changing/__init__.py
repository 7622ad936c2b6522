"""The changes that the console offers. Each goes through a public call, and into the log."""

from __future__ import annotations

from werkzeug.exceptions import BadRequest

from fairqueue._broker import changes
from fairqueue._console.changing import settings, work
from fairqueue._console.changing.change import Outcome
from fairqueue._console.visit import Redirect, View, Visit
from fairqueue.monitoring._words import without_passwords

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
