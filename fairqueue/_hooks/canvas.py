"""Hooks in Celery's canvas. By the time a task reaches `send_task`, its part in one is lost."""

from __future__ import annotations

from celery import Task, canvas

from fairqueue._hooks.hook import Hook, Wrap, replace_method

HOOKS = [
    Hook("celery.canvas:Signature", "apply_async", "Tells a chain's next link from a new task."),
    Hook("celery.canvas:group", "apply_async", "A group is admitted whole or refused whole."),
    Hook("celery.canvas:chord", "apply_async", "A chord is admitted whole or refused whole."),
    Hook("celery.canvas:_chain", "apply_async", "A chain's tenant follows all of its links."),
    Hook("celery.app.task:Task", "replace", "A replacement is started work, and is never refused."),
    Hook("celery.app.task:Task", "apply", "With no queue to go back to, `Pushback` would vanish."),
]


def wrap_apply_async(*, single: Wrap, chain: Wrap, group_or_chord: Wrap) -> None:
    replace_method(canvas.Signature, "apply_async", single)
    replace_method(canvas._chain, "apply_async", chain)
    replace_method(canvas.group, "apply_async", group_or_chord)
    replace_method(canvas.chord, "apply_async", group_or_chord)


def wrap_replace(wrap: Wrap) -> None:
    replace_method(Task, "replace", wrap)


def wrap_apply(wrap: Wrap) -> None:
    replace_method(Task, "apply", wrap)
