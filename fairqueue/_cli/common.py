"""What every command shares: finding the app, and turning errors into one clear message."""

from __future__ import annotations

import contextlib
import getpass
import json
import math
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import click
from celery import Celery
from celery.app.utils import find_app
from kombu.exceptions import OperationalError
from pydantic import BaseModel
from redis import exceptions

from fairqueue._app import FairQueue, attached
from fairqueue._broker import changes, policies
from fairqueue._errors import LayoutError, PolicyError
from fairqueue._policy import units
from fairqueue._policy.source import tolerating_errors
from fairqueue.monitoring._words import address, printable, redis_trouble, without_passwords

_NAME_THE_APP = "Name it as you do for Celery, before the command: fairqueue -A tasks status"
_INSTALLED = re.compile(r"site-packages|dist-packages|^<")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")


class Count(click.IntRange):
    """A whole number from `least` up. A huge one means "all", and is cut to what Redis can read."""

    name = "whole number"

    def __init__(self, least: int) -> None:
        super().__init__(least)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        return min(int(super().convert(value, param, ctx)), 10**9)


class Number(click.FloatRange):
    """A number in a range. Click's own type lets "nan" through, since it compares with nothing."""

    name = "number"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        number = float(super().convert(value, param, ctx))
        if math.isnan(number):
            self.fail(f"{value} is not a number from {self.min} to {self.max}.", param, ctx)
        return number


def valid_tenant(text: str) -> str:
    """The type of an argument that names a tenant."""
    if (parsed := units.parse_tenant(text)) is None:
        raise ValueError("a tenant id cannot be empty")
    return parsed


def valid_id(text: str) -> str:
    """The type of an argument that is a task's id or name."""
    if not text:
        raise ValueError("it cannot be empty")
    return text


def flags_for(model: type[BaseModel]) -> list[click.Option]:
    """An option for each of the model's keys."""
    return [
        click.Option([f"--{key.replace('_', '-')}"], metavar="VALUE", help=field.description)
        for key, field in model.model_fields.items()
    ]


def given_keys(
    pairs: Iterable[str], flags: Mapping[str, str | None], *, example: str, noun: str = "key"
) -> dict[str, str | None]:
    """The keys that were given as KEY=VALUE or as flags. An empty value is None."""
    given = {key: value for key, value in flags.items() if value is not None}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise click.UsageError(f"{pair!r} is not {noun.upper()}=VALUE, such as {example}.")
        given[key.strip().replace("-", "_")] = value
    if not given:
        raise click.UsageError(f"Give a {noun} to set, such as {example}.")
    return {key: value or None for key, value in given.items()}


def as_pairs(given: Mapping[str, str | None]) -> str:
    """What `given_keys` gave, as it could be typed again."""
    return " ".join(f"{key}={value or ''}" for key, value in given.items())


class Failure(click.ClickException):
    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(printable, without_passwords(message).split("\n"))))


def _import_failure(name: str, error: Exception) -> Failure:
    module = name.partition(":")[0]
    if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
        if module.endswith(".py") or "/" in module:
            dotted = module.removesuffix(".py").removeprefix("./").replace("/", ".")
            return Failure(f"-A takes a module's name, not a file's: try -A {dotted}")
        return Failure(
            f"There is no module {error.name!r} in {Path.cwd()} or on Python's path. "
            "Run this where you run `celery`, with the same -A."
        )
    # When the attribute is missing, Celery goes on to try the whole name as a module.
    if isinstance(error, ModuleNotFoundError) and error.name == name:
        error = AttributeError(f"{module} has no {name.partition(':')[2]!r}")
    frames = traceback.extract_tb(error.__traceback__)
    imported = [frame for frame in frames if frame.name == "<module>"]
    if not imported and isinstance(error, AttributeError | ValueError | TypeError):
        return Failure(f"-A {name} names no Celery app ({error}). Give it as MODULE:ATTRIBUTE.")
    own = [frame for frame in imported if not _INSTALLED.search(frame.filename)]
    where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    # kombu wraps a ValueError, and so a PolicyError, in one that says the same again.
    if str(error).startswith("Couldn't import") and isinstance(error.__context__, ValueError):
        error = error.__context__
    return Failure(f"Importing {module} failed{where}. {type(error).__name__}: {error}")


class Session:
    """One run of the command."""

    def __init__(self) -> None:
        self.app_name: str | None = None

    @cached_property
    def fq(self) -> FairQueue:
        if not self.app_name:
            raise Failure(f"This command needs the Celery app. {_NAME_THE_APP}, or set CELERY_APP.")
        try:
            app = find_app(self.app_name)
            if isinstance(app, FairQueue):
                return app
            if isinstance(app, Celery):
                # Configuration is lazy, and an app may attach its FairQueue once it is loaded.
                app.conf.get("broker_url")
        except PolicyError:
            raise
        except Exception as error:
            raise _import_failure(self.app_name, error) from None
        if not isinstance(app, Celery):
            raise Failure(
                f"-A {self.app_name} is a {type(app).__name__}, not a Celery app. "
                "Give the Celery app as MODULE:ATTRIBUTE."
            )
        if not (fq := attached(app)):
            raise Failure(
                f"The Celery app in {self.app_name} has no FairQueue. Where the app is made, add\n"
                "    from fairqueue import FairQueue\n"
                "    fq = FairQueue(app)"
            )
        return fq

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except click.NoSuchOption as error:
            if error.option_name not in ("-A", "--app"):
                raise
            raise click.UsageError(f"-A is in the wrong place. {_NAME_THE_APP}") from None
        except (PolicyError, LayoutError) as error:
            raise Failure(str(error)) from None
        except (exceptions.RedisError, OperationalError) as error:
            raise Failure(self.describe(error)) from None

    def describe(self, error: Exception) -> str:
        """What went wrong with Redis, and what to do."""
        if "fq" not in vars(self):
            return redis_trouble("Redis", error)
        where = f"Redis at {address(self.fq._server.describe())}"
        return redis_trouble(where, error, "store" if self.fq._has_store else "broker_url")


def session() -> Session:
    return click.get_current_context().ensure_object(Session)


def fair_queue() -> FairQueue:
    """The FairQueue of the app that -A names."""
    fq = session().fq
    fq._ignores_eager_mode = True
    try:
        fq._server.describe()
    except PolicyError:
        raise
    except ValueError:
        # The parser's own message quotes the part that it could not read, which may be a password.
        raise Failure(
            "broker_url is not a valid URL. Percent-encode any / ? # or @ in its password."
        ) from None
    return fq


def fair_queue_despite_policy() -> FairQueue:
    """The same, even if its policy file is broken or lacks a resource that its tasks name."""
    with tolerating_errors():
        return fair_queue()


def fair_queue_for_reading() -> FairQueue:
    """The same for a command that changes nothing. A broken policy file is only a warning."""
    fq = fair_queue_despite_policy()
    broken, policy = fq._source.error, fq._broker.policy()
    # Running processes reject a file that lacks a task's resource, as they do a broken one.
    problems = str(broken).splitlines() if broken else fq._edits.missing_resources(policy, policy)
    if problems:
        try:
            running = policies.running_policy(fq._broker)
        except (exceptions.RedisError, OperationalError) as error:
            raise Failure("\n".join([*problems, session().describe(error)])) from None
        if running:
            fq._source.use_until_mended(running)
            problems.append("This shows the policy that the fleet is running, read from Redis.")
        elif broken:
            problems.append("This uses the default policy, so weights and lateness may be wrong.")
    for problem in problems:
        warn(problem)
    return fq


def known_queues(fq: FairQueue, only: str | None = None) -> list[str]:
    """Every queue, or just the one that the user named, which must exist."""
    try:
        return fq._known_queues(only)
    except ValueError as error:
        raise Failure(str(error)) from None


def confirm(question: str, yes: bool) -> None:
    try:
        is_sure = yes or click.confirm(question)
    except click.Abort:
        raise Failure(
            "There was no answer, so nothing was changed. In a script, add --yes."
        ) from None
    if not is_sure:
        raise Failure("Nothing was changed.")


def note_change(what: str) -> None:
    """Adds to the log of changes that the console shows."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = "someone"
    changes.note(session().fq._broker, f"{user} (command line)", without_passwords(what))


def warn(message: str) -> None:
    click.echo(f"Warning: {printable(message)}", err=True)


def print_json(value: Any) -> None:
    # ASCII only, so no name can carry a terminal escape.
    click.echo(json.dumps(value))
