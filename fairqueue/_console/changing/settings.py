"""Sets and resets the overrides of tenants and resources."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from fairqueue._broker import admin, resources
from fairqueue._broker.names import Copy
from fairqueue._console import words
from fairqueue._console.changing.change import BadForm, Change, Outcome, Question
from fairqueue._console.visit import Visit
from fairqueue._errors import PolicyError
from fairqueue._policy.model import ResourceOverride, TenantPolicy
from fairqueue.monitoring._obstacles import name_of


def _typed(visit: Visit, keys: Iterable[str]) -> dict[str, str | None]:
    """Only the fields that were edited, so that an old form does not undo another's change."""
    form = visit.request.form
    typed = {key: form[key].strip() for key in keys if key in form}
    return {key: it or None for key, it in typed.items() if it != form.get(f"was.{key}", "")}


def _set(subject: str, keys: dict[str, str | None], call: Callable[..., None]) -> Outcome:
    if not keys:
        return Outcome("No setting was edited, so nothing was changed.", is_done=False)
    try:
        call(**keys)
    except (PolicyError, TypeError, ValueError) as error:
        raise BadForm(error) from None
    parts = (f"{key} = {it}" if it else f"{key} as in the policy" for key, it in keys.items())
    return Outcome(f"Set {', '.join(parts)} for {subject}.")


def _was_reset(subject: str, override: dict[str, object]) -> Outcome:
    had = f", whose override was {words.setting(override)}" if override else ""
    return Outcome(f"Reset {subject}{had}.")


def _set_tenant(visit: Visit) -> Outcome:
    tenant, fq = visit.required("tenant"), visit.store.fq
    keys = _typed(visit, TenantPolicy.model_fields)
    return _set(f"tenant {tenant!r}", keys, lambda **keys: fq.set_tenant(tenant, **keys))


def _reset_tenant(visit: Visit) -> Outcome:
    tenant = visit.required("tenant")
    layer = admin.read_override(visit.store.broker, tenant).layer
    visit.store.fq.reset_tenant(tenant)
    return _was_reset(f"tenant {tenant!r}", layer.model_dump(mode="json", exclude_none=True))


def _copy(visit: Visit) -> Copy:
    return Copy(visit.required("name"), visit.query.get("key"))


def _set_resource(visit: Visit) -> Outcome:
    copy, fq = _copy(visit), visit.store.fq
    keys = _typed(visit, ResourceOverride.model_fields)
    return _set(name_of(copy), keys, lambda **keys: fq.set_resource(*copy, **keys))


def _ask_reset_resource(visit: Visit) -> Question:
    """It asks, since a breaker that was cleared cannot be opened again by hand."""
    override = resources.read_override(visit.store.broker, copy := _copy(visit))
    removes = f"removes its override ({words.setting(override)}), and " if override else ""
    keys = "" if copy.key else ", for all of its keys too. Their own overrides stay"
    detail = f"This {removes}clears any pushback, slowed rate and open breaker{keys}."
    return Question(f"Reset {name_of(copy)}?", detail, "Reset")


def _reset_resource(visit: Visit) -> Outcome:
    override = resources.read_override(visit.store.broker, copy := _copy(visit))
    visit.store.fq.reset_resource(*copy)
    return _was_reset(name_of(copy), override)


CHANGES = {
    "set-tenant": Change(_set_tenant),
    "reset-tenant": Change(_reset_tenant),
    "set-resource": Change(_set_resource),
    "reset-resource": Change(_reset_resource, _ask_reset_resource),
}
