"""Fails when a private name of Celery, kombu or billiard moves, or is used outside its module."""

import ast
import inspect
import re
from pathlib import Path

import kombu.transport
import pytest
from billiard.pool import ApplyResult, Pool
from celery import Celery, _state, canvas
from celery.backends.base import Backend
from celery.backends.redis import ResultConsumer
from celery.concurrency import asynpool, prefork
from kombu.transport.redis import Channel

import fairqueue

pytestmark = pytest.mark.short
PACKAGE = Path(fairqueue.__file__).parent

# Each method, with the arguments that fairqueue passes by position.
METHODS = {
    Channel: {
        "_size": ["queue"],
        "_purge": ["queue"],
        "_has_queue": ["queue"],
        "_delete": ["queue"],
        "_queue_bind": ["exchange", "routing_key", "pattern", "queue"],
        "_q_for_pri": ["queue", "pri"],
        "_lookup": ["exchange", "routing_key"],
        "_get_message_priority": ["message", "reverse"],
        "_update_queue_cycle": [],
    },
    Backend: {"_call_task_errbacks": ["request", "exc", "traceback"]},
    ResultConsumer: {"_reconnect_pubsub": []},
}
# Each attribute, and the code that sets or defines it.
ATTRIBUTES = {
    "_active_queues": kombu.transport.virtual.Channel,
    "_transport_cache": kombu.transport,
    "_pubsub": ResultConsumer,
    "_preconf": Celery,
    "_pool": prefork.TaskPool,
    "_producer_pool": type(Celery(set_as_current=False).amqp),
    "_task_stack": _state,
    "_chain": canvas,
    "_accepted": ApplyResult,
    "_job": ApplyResult,
    "_cache": Pool,
    "_write_to": asynpool.AsynPool,
    "_is_alive": asynpool.AsynPool,
    "_busy_workers": asynpool.AsynPool,
}


def names_in(source):
    nodes = list(ast.walk(ast.parse(source)))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.name for node in nodes if isinstance(node, ast.alias)}
    defined = {
        node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    defined |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    defined |= {
        n.attr for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)
    }
    return {name for name in used if name.startswith("_") and not name.endswith("__")}, defined


@pytest.mark.parametrize(("owner", "name"), [(o, name) for o in METHODS for name in METHODS[o]])
def test_each_method_takes_what_is_passed(owner, name):
    expected = METHODS[owner][name]
    assert (
        list(inspect.signature(getattr(owner, name)).parameters)[1 : len(expected) + 1] == expected
    )


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_each_attribute_is_still_there(name):
    assert name in re.findall(r"\w+", inspect.getsource(ATTRIBUTES[name]))


def test_every_private_name_in_use_is_pinned_above():
    used, _ = names_in((PACKAGE / "_private.py").read_text())
    pinned = {*ATTRIBUTES, *(name for names in METHODS.values() for name in names)}
    assert used - pinned == {"_state", "_stock_lists"}


def test_no_other_module_uses_a_private_name_that_is_not_fairqueues_own():
    used, own = (
        set(),
        {"_replace", "_asdict", "_fields", *(path.stem for path in PACKAGE.rglob("*"))},
    )
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "_private.py"}:
        names = names_in(path.read_text())
        used, own = used | names[0], own | names[1]
    assert used - own == set()
