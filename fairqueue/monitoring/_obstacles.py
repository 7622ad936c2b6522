"""What holds back some of a tenant's tasks, in words that follow "waiting for"."""

from __future__ import annotations

import json
import math
import shlex

from fairqueue._broker.names import Copy
from fairqueue._broker.resource_figures import of_copy
from fairqueue._broker.resources import CopyState
from fairqueue._broker.stats import CopyStats, Wait
from fairqueue._policy.units import read_key
from fairqueue.monitoring._words import counted, span

_AHEAD = {
    "running": "is running",
    "retrying": "waits to retry",
    "waiting": "has not started yet",
}


def _word(text: str, placeholder: str) -> str:
    return shlex.quote(text) if text.isprintable() else placeholder


def _typed(key: str) -> str:
    """Text that only looks like a tuple's key goes in a list of its own."""
    return key if read_key(key) == key else json.dumps([key], ensure_ascii=False)


def _command(verb: str, copy: Copy, rest: str = "") -> str:
    key = f" --key {_word(_typed(copy.key), 'KEY')}" if copy.key else ""
    return f"`fairqueue resource {verb} {_word(copy.resource, 'NAME')}{key}{rest}`"


def name_of(copy: Copy) -> str:
    return f"{f'key {copy.key!r} of ' if copy.key else ''}resource {copy.resource!r}"


def debt_of(figures: CopyStats) -> str | None:
    if not (figures.tokens and figures.token_debt):
        return None
    owed = counted(math.ceil(figures.token_debt), "token")
    return f"owes {owed}, which will take about {span(figures.token_debt / figures.tokens)}"


def _stop(copy: CopyState) -> str | None:
    figures, account = of_copy(copy), copy.account
    if account:
        reopens = account.get("reopens", 0) if copy.rules.get("breaker") else 0
        pushed_until = account.get("held_until", 0)
        fault = "failures" if reopens >= pushed_until else "pushbacks"
        left = span(copy.seconds_until(max(reopens, pushed_until)))
        return f"which holds back this tenant alone, for its own {fault}, for another {left}"
    if figures.breaker == "open":
        return (
            f"whose breaker is open for another {span(copy.seconds_until(copy.state['reopens']))}"
        )
    if figures.pushed_back_for:
        return f"which has pushed back for another {span(figures.pushed_back_for)}"
    return "whose breaker is half open" if figures.breaker == "half_open" else None


def _shortage(copy: CopyState, is_paced: bool) -> tuple[str, str] | None:
    """What the copy is short of, and the override that would give it more."""
    figures = of_copy(copy)
    if figures.limit and figures.in_use >= figures.limit:
        return f"which is full ({figures.in_use} of {figures.limit} in use)", "limit=N"
    # Between two starts nothing is owed for an instant, so what was last scarce counts too.
    scarce = copy.obstacle if copy.obstacle in ("rate", "tokens") else copy.state.get("scarce")
    if is_paced and figures.tokens and (scarce == "tokens" or not figures.rate):
        allowed = (
            f"{figures.tokens * 60:,.0f}" if figures.tokens > 1 else f"{figures.tokens * 60:.3g}"
        )
        debt = f" and {owes}" if (owes := debt_of(figures)) else ""
        return f"which is out of tokens (it allows {allowed} a minute){debt}", "tokens=N/min"
    if is_paced and figures.rate:
        return f"which allows {figures.rate:.3g} starts a second", "rate=N/s"
    return None


def closed_copy(name: Copy, copy: CopyState, *, is_paced: bool) -> str | None:
    """None if nothing closes it. Its rates count only if the caller knows that it `is_paced`."""
    if stop := _stop(copy):
        also = ", which also removes its override" if copy.override else ""
        return f"{name_of(name)}, {stop}. To clear that: {_command('reset', name)}{also}."
    if shortage := _shortage(copy, is_paced):
        state, key = shortage
        return f"{name_of(name)}, {state}. To allow more: {_command('set', name, f' {key}')}."
    return None


def rate_limit(resource: str) -> str | None:
    """A task's own `rate_limit` is a resource that the policy does not name."""
    is_of_task = resource.startswith("~")
    return f"the fleet-wide rate_limit of task {resource[1:]!r}." if is_of_task else None


def _at_resource(wait: Wait, copies: dict[Copy, CopyState]) -> str:
    if not wait.resource:
        return f"other resources or keys{', which hold them back' if wait.held else ''}."
    name = Copy(wait.resource, wait.key)
    if copy := copies.get(name):
        # Room that is promised to other waiting tasks is an obstacle too, and is no rate's doing.
        closed = closed_copy(name, copy, is_paced=copy.obstacle != "limit")
    else:
        closed = rate_limit(name.resource)
    return closed or f"a turn at {name_of(name)}."


def of_member(wait: Wait, tenant: str, most: object) -> str:
    """`most` is the tenant's `member_max_running`, which this process's policy may lack."""
    who = f"member {wait.member!r} to end: it" if wait.member else "other members to end: each"
    number = f" of {most:,}" if isinstance(most, int) else ""
    return (
        f"tasks of {who} is at the tenant's member_max_running{number}. To allow more: "
        f"`fairqueue tenant set {_word(tenant, 'TENANT')} member_max_running=N`."
    )


def of_wait(wait: Wait, copies: dict[Copy, CopyState]) -> str:
    """For any cause but a member's cap."""
    if wait.cause == "resource":
        return _at_resource(wait, copies)
    if wait.cause == "debounce":
        return "a debounce to end: each further call puts the start off, up to max_debounce."
    if wait.cause == "pushback":
        return (
            "another try, having been put off by a pushback. Its resource's max_pushback (by "
            "default an hour) bounds that wait, and `fairqueue resource reset` does not end it."
        )
    keyword = "ordered_by" if wait.cause == "order" else "unique_by"
    if not wait.ahead:
        state = "waiting or to be retried" if wait.held else "running"
        return f"earlier tasks of other {keyword} keys, which are {state}."
    earlier = f"another copy of task {wait.task!r}" if wait.task else "an earlier task"
    return f"{earlier} with {keyword} key {wait.key!r}, which {_AHEAD[wait.ahead]}."
