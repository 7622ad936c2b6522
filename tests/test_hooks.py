"""The list of hooks in Celery and kombu is whole, is checked at start, and is all tested."""

import ast
import pkgutil
import re
from pathlib import Path

import celery
import pytest
from celery import Celery
from kombu.transport.redis import Channel

import fairqueue
from fairqueue import FairQueue, PolicyError
from fairqueue._hooks import check
from fairqueue._hooks.hook import Hook

pytestmark = pytest.mark.short
PACKAGE = Path(fairqueue.__file__).parent
HOOKS = [*check.PRODUCER_HOOKS, *check.WORKER_HOOKS]


def private_names(paths):
    """The private names that these files use, and those that they define."""
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.name for node in nodes if isinstance(node, ast.alias)}
    defined = {n.name for n in nodes if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)}
    stored = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
    defined |= {getattr(n, "id", None) or getattr(n, "attr", None) for n in stored}
    return {name for name in used if name.startswith("_") and not name.endswith("__")}, defined


@pytest.fixture
def start():
    check.check_celery.cache_clear()
    yield lambda: FairQueue(Celery(set_as_current=False))
    check.check_celery.cache_clear()


def test_the_installed_celery_has_every_hook():
    check.require(HOOKS)


def test_every_private_name_in_the_folder_is_listed():
    used, _ = private_names((PACKAGE / "_hooks").glob("*.py"))
    listed = {word for hook in HOOKS for word in re.findall(r"\w+", f"{hook.owner} {hook.name}")}
    assert used - listed == set()


def test_no_other_module_uses_a_private_name_that_is_not_fairqueues_own():
    used, own = private_names(p for p in PACKAGE.rglob("*.py") if p.parent.name != "_hooks")
    own |= {"_replace", "_asdict", "_fields", *(path.stem for path in PACKAGE.rglob("*"))}
    assert used - own == set()


def test_every_hook_has_a_test_of_its_behaviour():
    sources = "".join(path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
    marks = re.findall(r"^@pytest\.mark\.hook\((.*?)\)", sources, re.MULTILINE | re.DOTALL)
    assert set(re.findall(r'"(.+?)"', " ".join(marks))) == {hook.label for hook in HOOKS}


def test_a_missing_method_is_named_at_start(start, monkeypatch):
    monkeypatch.delattr(Channel, "_q_for_pri")
    with pytest.raises(PolicyError, match=r"cannot run on Celery .* lacks Channel\._q_for_pri"):
        start()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("celery.gone", "x"),
        ("celery.canvas:Gone", "x"),
        ("celery.app.base:Celery", "_gone"),
        ("billiard.pool:Pool", "_job"),
    ],
)
def test_a_missing_module_class_or_attribute_is_named(owner, name):
    with pytest.raises(PolicyError, match=f"lacks .*{name}"):
        check.require([Hook(owner, name, "")])


def test_a_celery_newer_than_was_tested_is_a_warning(start, monkeypatch):
    monkeypatch.setattr(celery, "VERSION", (6, 0, 0))
    with pytest.warns(RuntimeWarning, match="Celery 6.0 is newer"):
        start()


def test_methods_that_another_library_has_replaced_hide_no_hook(monkeypatch):
    for owner in {pkgutil.resolve_name(hook.owner) for hook in HOOKS}:
        if isinstance(owner, type):
            monkeypatch.setattr(owner, "__init__", lambda *arguments, **options: None)
    check.require(HOOKS)
