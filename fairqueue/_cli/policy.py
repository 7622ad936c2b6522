"""`fairqueue validate` and `schema`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import click
from click.core import ParameterSource
from kombu.exceptions import OperationalError
from redis import RedisError

from fairqueue._app import FairQueue
from fairqueue._broker import policies
from fairqueue._broker.asking import name_shards, shards_down
from fairqueue._cli.common import fair_queue_despite_policy, json_option, print_json, session, warn
from fairqueue._errors import PolicyError
from fairqueue._policy.model import Policy
from fairqueue._policy.source import read_policy
from fairqueue.monitoring._words import counted, listed, printable, without_passwords


def _check_against_app(fq: FairQueue, policy: Policy) -> None:
    """Raises `PolicyError` if tasks or overrides name something that the policy lacks."""
    fq._app.loader.import_default_modules()
    running, missing_plans = None, []
    try:
        missing_plans = policies.missing_plans(fq._broker, policy)
        running = policies.running_policy(fq._broker)
        if down := shards_down(fq._broker):
            warn(f"Overrides were not checked on {name_shards(down)}, which did not answer.")
    except (RedisError, OperationalError) as error:
        warn(without_passwords(f"Overrides were not checked. {session().describe(error)}"))
    problems = fq._edits.missing_resources(running or fq._broker.policy(), policy)
    if problems := [*problems, *map(str, missing_plans)]:
        raise PolicyError("\n".join(problems))


def _checked_policy(file: Path | None) -> tuple[object, Policy]:
    """What to call the policy, and the policy."""
    root = click.get_current_context().find_root()
    # CELERY_APP may be set for other reasons, where the app cannot even be imported.
    if file and root.get_parameter_source("app") is not ParameterSource.COMMANDLINE:
        return file, read_policy(file)
    if not session().app_name:
        raise click.UsageError("Name a policy file, or the app: fairqueue -A tasks validate")
    fq = fair_queue_despite_policy()
    if not file and fq._source.error:
        raise fq._source.error
    policy = read_policy(file) if file else fq._broker.policy()
    _check_against_app(fq, policy)
    return file or fq._source.path or "The app's policy", policy


def _expiring_before_late(policy: Policy) -> list[str]:
    """Not an error, since those tenants may never use that queue."""
    layers = {
        "[defaults]": policy.defaults,
        **{f"plan {name!r}": plan for name, plan in policy.plans.items()},
        **{f"tenant {name!r}": tenant for name, tenant in policy.tenants.items()},
    }
    ages = {
        who: it.alert_age for who, it in layers.items() if isinstance(it.alert_age, int | float)
    }
    messages = []
    for name, queue in policy.queues.items():
        max_wait = queue.max_wait if queue.enabled else None
        if max_wait and (
            over := [f"{who} ({age:g}s)" for who, age in ages.items() if age >= max_wait]
        ):
            messages.append(
                f"In queue {name!r}, work expires at max_wait ({max_wait:g}s) before it can be "
                f"late by the alert_age of {listed(over)}."
            )
    return messages


@click.command()
@click.argument("file", type=click.Path(path_type=Path), required=False)
@json_option
def validate(file: Path | None, as_json: bool) -> None:
    """Check a policy, and exit 1 if it is wrong.

    With -A, FILE is by default the app's own, and it must also have every resource that the app's
    tasks name and every plan that overrides name.
    """
    try:
        name, policy = _checked_policy(file)
    except PolicyError as error:
        if not as_json:
            raise
        print_json({"valid": False, "errors": str(error).splitlines()})
        sys.exit(1)
    warnings = _expiring_before_late(policy)
    if as_json:
        verdict = {"valid": True, "errors": [], "fingerprint": policy._fingerprint}
        print_json(verdict | ({"warnings": warnings} if warnings else {}))
        return
    for message in warnings:
        warn(message)
    nouns = ("plan", "tenant", "queue", "resource")
    parts = ", ".join(counted(len(getattr(policy, f"{noun}s")), noun) for noun in nouns)
    click.echo(printable(f"{name} is valid: {parts}. Its fingerprint is {policy._fingerprint}."))


@click.command()
@click.option("--json", is_flag=True, expose_value=False, help="It prints JSON in any case.")
def schema() -> None:
    """Print the policy's JSON Schema, for editors."""
    click.echo(json.dumps(Policy.model_json_schema(), indent=2))
