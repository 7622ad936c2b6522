"""Each numeric flag takes a number in its plain meaning, or says what is wrong with it."""

import click
import pytest

from fairqueue._cli import main


def numeric_flags(command, words=()):
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from numeric_flags(command.get_command(None, name), (*words, name))
    for option in command.params:
        is_number = isinstance(option.type, click.types.IntParamType | click.types.FloatParamType)
        if is_number or option.metavar == "TIME":
            yield " ".join((*words, option.opts[-1]))


@pytest.mark.parametrize("flag", list(numeric_flags(main)))
def test_no_flag_takes_nan_infinity_or_a_negative_number(desk, flag):
    for value in ("nan", "-NaN", "inf", "1e999", "-1", ""):
        assert f"Invalid value for '{flag.split()[-1]}'" in desk.run(*flag.split(), value, code=2)


@pytest.mark.parametrize(
    "flag",
    ["top --interval", "top --count", "exporter --tenants", "simulate --slots", "record --limit"],
)
def test_zero_is_an_error_where_it_has_no_meaning(desk, flag):
    assert "is not in the range" in desk.run(*flag.split(), "0", code=2)


def test_a_huge_count_means_all(desk):
    desk.setup()
    dead, _ = desk.send("acme", 2)
    desk.start()
    desk.finish("undecodable")
    assert "acme" in desk.run("status", "--tenants", "9" * 25)
    assert dead.id in desk.run("dead", "list", "--limit", "9" * 25)


@pytest.mark.parametrize("key", ["weight", "max-queued", "max-running", "burst", "rate", "quota"])
def test_an_override_that_is_no_amount_changes_nothing(desk, key):
    desk.setup()
    for value in ("nan", "inf", "1e999", "-1"):
        assert key.replace("-", "_") in desk.run("tenant", "set", "a", f"--{key}", value, code=1)
    assert desk.json("tenant", "show") == []
