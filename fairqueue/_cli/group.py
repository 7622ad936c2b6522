"""The group of commands, each imported only when it is asked for."""

from __future__ import annotations

import importlib
from typing import Any

import click

from fairqueue._cli.common import Session
from fairqueue._policy.explain import did_you_mean

# Each command is the attribute of its own name in a module of this package.
_MODULES = {
    "status": "status",
    "top": "top",
    "why": "status",
    "check": "status",
    "console": "console",
    "exporter": "exporter",
    "tasks": "tasks",
    "tenant": "tenant",
    "usage": "usage",
    "resource": "resource",
    "pause": "control",
    "resume": "control",
    "purge": "control",
    "eject": "control",
    "move": "move",
    "dead": "dead",
    "fleet": "fleet",
    "worker": "fleet",
    "validate": "policy",
    "schema": "policy",
    "demo": "demo",
    "simulate": "simulate",
    "record": "simulate",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"fairqueue._cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULES and not ctx.resilient_parsing:
            ctx.fail(
                f"There is no command {args[0]!r}; {did_you_mean(args[0], _MODULES, 'commands')}"
            )
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with ctx.ensure_object(Session).explaining():
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "-A",
    "--app",
    metavar="APP",
    envvar="CELERY_APP",
    show_envvar=True,
    help="The Celery app, as `celery -A` takes it.",
)
@click.version_option(package_name="fairqueue", message="fairqueue %(version)s")
@click.pass_obj
def main(session: Session, app: str | None) -> None:
    """Watch and control a Celery app that runs on fairqueue."""
    session.app_name = app
