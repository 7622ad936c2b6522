"""`fairqueue validate` and `schema`. They need no app and no Redis."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import click

from fairqueue._cli.common import json_option, print_json
from fairqueue._errors import PolicyError
from fairqueue._policy.model import Policy
from fairqueue._policy.source import read_policy
from fairqueue.monitoring._words import counted, printable


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@json_option
def validate(file: Path, as_json: bool) -> None:
    """Check a policy file, and exit 1 if it is wrong."""
    try:
        policy = read_policy(file)
    except PolicyError as error:
        if not as_json:
            raise
        print_json({"valid": False, "errors": str(error).splitlines()})
        sys.exit(1)
    if as_json:
        print_json({"valid": True, "errors": [], "fingerprint": policy._fingerprint})
        return
    nouns = ("plan", "tenant", "queue", "resource")
    parts = ", ".join(counted(len(getattr(policy, f"{noun}s")), noun) for noun in nouns)
    click.echo(printable(f"{file} is valid: {parts}. Its fingerprint is {policy._fingerprint}."))


@click.command()
@click.option("--json", is_flag=True, expose_value=False, help="It prints JSON in any case.")
def schema() -> None:
    """Print the policy's JSON Schema, for editors."""
    click.echo(json.dumps(Policy.model_json_schema(), indent=2))
