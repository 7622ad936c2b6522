"""`fairqueue resource`."""

import json
import shlex

import pytest

from fairqueue import Use
from fairqueue._broker import resource_figures, resources
from tests.cli.test_flow import BY_HOST, arrange, send
from tests.cli.test_reading import row


def test_set_show_and_reset(desk):
    job = arrange(desk, resource=BY_HOST)
    send(job, 9), send(job, 9, "b")
    assert len(desk.start(20)) == 4
    desk.run("resource", "set", "host", "limit=3", "--max-waiting", "5")
    output = desk.run("resource", "set", "host", "--key", "a", "--limit", "5")
    assert row(output, "limit") == ["limit", "5", "key's", "override"]
    assert row(output, "max_waiting") == ["max_waiting", "5", "override"]
    assert len(desk.start(20)) == 4
    shown = desk.json("resource", "show", "host")
    assert shown["override"] == {"limit": 3, "max_waiting": 5}
    assert [(k, it["in_use"], it["limit"]) for k, it in shown["keys"].items()] == [
        ("a", 5, 5),
        ("b", 3, 3),
    ]
    assert shown["figures"] == desk.json("status")["resources"]["host"]
    assert desk.json("resource", "show", "host", "--key", "a")["override"] == {"limit": 5}
    assert len(desk.json("resource", "show")["overrides"]) == 2
    desk.run("resource", "set", "host", "limit=")
    assert desk.fq.stats().resources["host"].limit == 2
    desk.run("resource", "reset", "host")
    assert desk.json("resource", "show")["overrides"] == [
        {"resource": "host", "key": "a", "override": {"limit": 5}}
    ]
    desk.run("resource", "reset", "host", "--key", "a")
    assert desk.json("resource", "show")["overrides"] == []


def test_the_figures_are_those_in_force(desk):
    job = arrange(desk, {"limit": 2, "rate": "10/s"}, resource="host")
    desk.run("resource", "set", "host", "limit=unlimited", "rate=4/s", "tokens=60000/min")
    send(job, 1)
    desk.start()
    desk.finish("pushback", detail="5000")
    host = desk.fq.stats().resources["host"]
    assert (host.limit, host.rate, host.tokens, host.pushed_back_for) == (None, 2, 900, 5)
    assert row(desk.run("status"), "host")[-1] == "54k/min"
    desk.run("resource", "reset", "host")
    host = desk.fq.stats().resources["host"]
    assert (host.limit, host.rate, host.tokens, host.pushed_back_for) == (2, 10, None, 0)


@pytest.mark.parametrize("key", [None, "a b", ("eu", 42), '["eu", 42]', "[]"])
def test_reset_gives_the_command_that_sets_the_override_again(desk, key):
    arrange(desk)
    keys = {"rate": "5/10s", "tokens": "unlimited", "max_pushback": 90.5}
    desk.fq.set_resource("host", key, limit=8, breaker={"cooldown": "2m"}, **keys)
    before = resources.overrides(desk.broker)
    which = ["--key", json.dumps(key if isinstance(key, tuple) else [key])] if key else []
    command = desk.run("resource", "reset", "host", *which).split("`")[1]
    assert "Removed" not in desk.run("resource", "reset", "host", *which)
    assert resources.overrides(desk.broker) == {}
    desk.run(*shlex.split(command)[1:])
    assert resources.overrides(desk.broker) == before


def test_show_writes_rates_and_times_as_set_takes_them(desk):
    arrange(desk, {"rate": "100/h", "tokens": "1234567/day"})
    desk.fq.set_resource("host", "a", rate="5/10s")
    output = desk.run("resource", "show", "host")
    assert row(output, "max_pushback")[1] == "1h"
    for shown in (output, desk.run("resource", "show")):
        assert {"100/h", "1234567/day"} <= set(row(shown, "host"))
    assert "5/10s" in row(output, "a")


def test_a_debt_of_tokens_is_shown_until_it_is_paid(desk):
    job = arrange(desk, {"tokens": "6000/min"}, resource=Use("host", "key", tokens=6000))
    send(job, 2)
    desk.start(2)
    desk.now += 10
    debt = "owes 5,000 tokens, which will take about 50s"
    assert debt in desk.why()[1]
    for words in ([], ["--key", "a"]):
        assert f"Key 'a' of resource 'host' {debt}." in desk.run("resource", "show", "host", *words)
    desk.now += 50
    assert "owes" not in desk.run("resource", "show", "host")


def test_one_key_of_a_breaker_keeps_the_others(desk):
    arrange(desk, {"breaker": {"min_calls": 3, "errors": ["OSError"]}})
    desk.run("resource", "set", "host", "breaker.cooldown=1m")
    breaker = desk.json("resource", "show", "host")["settings"]["breaker"]
    assert (breaker["cooldown"], breaker["min_calls"]) == (60, 3)
    assert row(desk.run("resource", "set", "host", "breaker=false"), "breaker")[1] == "false"


def test_the_lists_of_keys_are_bounded(desk, monkeypatch):
    job = arrange(desk, resource=BY_HOST)
    send(job, 1, "stopped")
    desk.start()
    desk.finish("pushback", detail="5000")
    for number in range(12):
        desk.fq.set_resource("host", key=f"vip{number}", limit=9)
        send(job, 1, f"k{number}")
    send(job, 1, "k7")
    desk.start(20)
    shown = desk.json("resource", "show", "host", "--keys", "2")
    assert list(shown["keys"])[:2] == ["stopped", "k7"] and len(shown["keys"]) == 5
    assert len(shown["overrides"]) == 2 and shown["more_overrides"]
    assert "more overrides" in desk.run("resource", "show")
    monkeypatch.setattr(resource_figures, "_KEYS_A_CALL", 5)
    assert desk.fq.stats().resources["host"].in_use == 13
    monkeypatch.setattr(resource_figures, "_MOST_COUNTED", 3)
    assert desk.fq.stats().resources["host"].in_use in (12, 13)


def test_the_override_of_a_resource_that_is_gone_can_be_removed(desk):
    arrange(desk)
    desk.fq.set_resource("host", limit=4)
    desk.setup({})
    assert "limit=4" in desk.run("resource", "show")
    assert "no longer has" in desk.run("resource", "reset", "host")
    assert resources.overrides(desk.broker) == {}


@pytest.mark.parametrize(
    ("words", "code", "advice"),
    [
        (("show", "hots"), 1, "did you mean 'host'"),
        (("set", "hots", "limit=1"), 1, "did you mean 'host'"),
        (("reset", "hots"), 1, "did you mean 'host'"),
        (("set", "host", "limt=1"), 1, "did you mean 'limit'"),
        (("set", "host", "limt="), 1, "did you mean 'limit'"),
        (("set", "host", "limit=0"), 1, "too small"),
        (("set", "host", "tokens=lots"), 1, "tokens"),
        (("set", "host", "breaker=maybe"), 1, "breaker"),
        (("set", "host", "breaker.cooldwn=1"), 1, "did you mean 'cooldown'"),
        (("set", "host", "adaptive=aimd"), 1, "cannot be overridden"),
        (("set", "host", "limit"), 2, "limit=4"),
        (("set", "host"), 2, "limit=4"),
        (("set", "host", "--key", "a"), 2, "Give a setting"),
        (("set", "host", "key=a", "limit=1"), 2, "write --key KEY"),
        (("set", "host", "--key", "[]", "limit=1"), 2, "cannot be empty"),
        (("set", "host", "--key", "", "limit=1"), 2, "cannot be empty"),
        (("reset", "host", "--key", "x" * 300), 2, "256"),
        (("show", "--key", "a"), 2, "Name the key's resource"),
    ],
)
def test_bad_input_changes_nothing_and_says_why(desk, words, code, advice):
    arrange(desk)
    assert advice in desk.run("resource", *words, code=code)
    assert resources.overrides(desk.broker) == {}
