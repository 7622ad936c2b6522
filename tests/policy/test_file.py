"""The policy file: its forms, its errors, its schema and its reloading."""

import logging
import os
import pickle
import re
from pathlib import Path

import jsonschema
import pytest

from fairqueue import Policy, PolicyError
from fairqueue._policy import model, source
from fairqueue._policy.source import PolicySource, read_policy, tomllib

GOOD = """\
lease = "30s"

[defaults]
max_queued = 10_000

[plans.pro]
weight = 4
rate = "100/s"
quota = "1000/day"
on_limit = "defer"

[tenants."café"]
plan = "pro"
max_running = "unlimited"

[queues.bulk]
patient = true
max_queued_bytes = "1GB"

[resources.llm]
limit = 8
breaker = { cooldown = "5s" }
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fairqueue.toml"


def typed_loosely(text):
    for neat, loose in {
        '"30s"': '"30 Seconds"', "10_000": '"10,000"', "= 4": '= "4"', "100/s": "100 / SEC",
        "1000/day": "1,000/day", "defer": "Defer", "unlimited": "Unlimited", "true": '"yes"',
        "1GB": "1 gb", "= 8": "= 8.0",
    }.items():  # fmt: skip
        text = text.replace(neat, loose)
    return text


@pytest.mark.parametrize(
    "saved",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        f"\ufeff{GOOD}".encode("utf-16-be"),
        GOOD.encode("utf-16-le"),
        GOOD.replace("\n", "\r\n").encode(),
        GOOD.replace("\n", "\r").encode(),
        GOOD.replace("t = ", "t\xa0=\xa0").encode(),
        typed_loosely(GOOD).encode(),
    ],
    ids=[
        "BOM",
        "UTF-16",
        "UTF-16BE",
        "UTF-16 with no BOM",
        "CRLF",
        "CR",
        "no-break spaces",
        "loose",
    ],
)
def test_every_form_of_a_file_is_the_same_policy(path, saved):
    path.write_bytes(saved)
    policy, neat = read_policy(path), Policy(**tomllib.loads(GOOD))
    assert policy == neat
    assert policy._fingerprint == neat._fingerprint
    assert policy._tenant("café").weight == 4


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("leese = 3", "leese: unknown key; did you mean 'lease'?"),
        ("[default]", "default: unknown key; did you mean 'defaults'?"),
        ("[defaults]\nMax-Queued = 3", "Max-Queued: unknown key; did you mean 'max_queued'?"),
        ("[tenants.bool]\nzzz = 3", "tenants.bool.zzz: unknown key; the keys here are: plan,"),
        ("[tenants.acme.com]\nweight = 3", 'a name with a dot needs quotes: [tenants."acme.com"]'),
        ("[tenants.acme.members.ann]\nweight = 3", "members have no settings of their own"),
        ("[plans.pro.member]\nmax_running = 3", "member_max_running bound each"),
        ("[members.ann]\nweight = 3", "members have no settings of their own"),
        ("[queues.q]\nreserved_for_plans = 2", "write reserved_for_plans = { pro = 2 }"),
        ('[queues.q]\nreserved_for_tenants = ["a"]', "write reserved_for_tenants = { acme = 2 }"),
        ("[queues.q]\nreserved_for_plan = 2", "did you mean 'reserved_for_plans'?"),
        ("[plans.pro]\nreserved = 2", "[queues.NAME] in the policy, with reserved_for_plans = {"),
        ("[tenants.a]\nreserved_slots = 2", "or reserved_for_tenants = { acme = 2 }"),
        ('[tenants.a]\nalert_age = "unlimited"', 'never late, write "never"'),
        ("[plans.a]\nalert_age = false", 'never late, write "never"'),
        ("[defaults]\nalert_age = 0", 'never late, write "never"'),
        ('[queues.q]\nalert_age = "never"', 'plans and tenants take alert_age = "never"'),
        ('[queues.q]\nheadroom = "10%"', "'10%' is not a whole number; write one such as 4 or"),
        ("[tenants]\nweight = 3", "tenants.weight: 3 is not a table; write [tenants.NAME]"),
        ("[[tenants]]\nweight = 3", "is not a table; write [tenants.NAME]"),
        ("weight = 3", "weight: this key belongs under [defaults] or under [plans.NAME]"),
        ("[queues.q]\nlease = 3", "queues.q.lease: this key belongs at the top, before any table"),
        ("[defaults]\nweight = 0", "defaults.weight: 0 is too small; the least is 0.001"),
        ("[defaults]\nmax_queued = 1.5", "defaults.max_queued: 1.5 is not a whole number"),
        ("[defaults]\nmax_running = 0", "defaults.max_running: 0 is too small; the least is 1"),
        ("[defaults]\nrate = 100", "defaults.rate: 100 is not a rate; write a count above 0 and a"),
        ('[defaults]\nrate = "9/month"', "make it a quota"),
        ('[defaults]\non_limit = "wait"', "'wait' is not a choice; write 'reject' or 'defer'"),
        ("[defaults]\nplan = 3", "defaults.plan: 3 is not a name; write it in quotes"),
        ('[plans.pro]\n[defaults]\nplan = "Pro"', "there is no [plans.Pro]; did you mean 'pro'?"),
        ('[plans.a]\nplan = "a"', "plans.a.plan: a plan cannot have a plan"),
        ('[tenants.""]', "tenants: each tenant needs an id of its own"),
        ('lease = "soon"', "lease: 'soon' is not a duration; write seconds"),
        ('dry_run = "maybe"', "dry_run: 'maybe' is not a switch; write true or false"),
        ("[queues.q]\nmax_wait = 5\nalert_age = 5", "q: max_wait (5s) must exceed alert_age"),
        ('[queues.q]\norder = "adaptive_lifo"', 'q: order = "adaptive_lifo" needs a target_wait'),
        ("[queues.q]\nconcurrency = 2", "add patient = true"),
        ("[resources.r]", "resources.r: a resource needs a limit, a rate or a breaker"),
        ("[resources.r]\nlimit = 2\nslow = 1", "slow need adaptive"),
        ('[resources.r]\nadaptive = "aimd"\nlimit = 9\nmax_limit = 4', "limit <= max_limit"),
        ("[resources.r.breaker]\ncooldwn = 1", "r.breaker.cooldwn: unknown key; did you mean"),
        ("[resources.r]\nbreaker = 7", "r.breaker: 7 is not a switch; write true or false"),
        ("[defaults]\nrate = 100/s", "not valid TOML"),
    ],
)
def test_an_error_names_the_file_the_key_and_what_would_be_right(path, text, says):
    path.write_text(text)
    with pytest.raises(PolicyError) as raised:
        PolicySource(path)
    assert str(raised.value).startswith(f"{path}: ")
    assert says in str(raised.value)


def test_every_error_is_listed_at_once():
    with pytest.raises(PolicyError) as raised:
        PolicySource({"lease": 0, "tenants": {7: {"wieght": 1}}})
    keys = [line.split(": ")[1] for line in str(raised.value).splitlines()]
    assert keys == ["lease", "tenants.7.wieght"]


def test_a_file_that_cannot_be_read_says_why(path):
    with pytest.raises(PolicyError, match="cannot read the policy: No such file"):
        PolicySource(path)
    path.write_bytes(GOOD.encode("cp1252"))
    with pytest.raises(PolicyError, match="save the file as UTF-8"):
        PolicySource(path)


def test_a_policy_survives_a_dump_and_a_pickle():
    policy = Policy(**tomllib.loads(GOOD))
    assert Policy(**policy.model_dump(mode="json")) == policy == pickle.loads(pickle.dumps(policy))


def test_the_schema_takes_good_policies_and_no_misspelt_key():
    schema = jsonschema.Draft202012Validator(Policy.model_json_schema())
    schema.check_schema(schema.schema)
    assert schema.is_valid({}) and schema.is_valid(tomllib.loads(GOOD))
    for key in ("lease", "max_queued ", "weight", "plan ", "patient", "limit ", "cooldown"):
        misspelt = re.sub(rf"\b{key}", f"x{key}", GOOD)
        assert not schema.is_valid(tomllib.loads(misspelt)), key


def test_the_reference_page_names_every_key():
    page = (Path(__file__).parents[2] / "docs/reference/policy.md").read_text(encoding="utf-8")
    sections = (
        Policy,
        model.TenantPolicy,
        model.QueuePolicy,
        model.ResourcePolicy,
        model.BreakerPolicy,
    )
    keys = {key for section in sections for key in section.model_fields}
    assert {key for key in keys if not re.search(rf"`\[?{key}\b", page)} == set()
    for example in re.findall(r"```toml\n(.*?)```", page, re.DOTALL):
        Policy(**tomllib.loads(example))


@pytest.fixture
def watched(path, monkeypatch):
    monkeypatch.setattr(source, "_RECHECK_S", 0)
    path.write_text("lease = 10")
    return PolicySource(path)


def save(path, text):
    """Each save gets a time of its own, however coarse the file system's clock."""
    later = path.stat().st_mtime_ns + 10**9 if path.exists() else 0
    path.write_text(text)
    os.utime(path, ns=(later, later))


def test_an_edit_is_picked_up_and_a_bare_save_changes_nothing(path, watched):
    before = watched.current()
    save(path, 'lease = "10s"  # a comment')
    assert watched.current() is before
    save(path, "lease = 20")
    assert watched.current().lease == 20


@pytest.mark.parametrize("damage", [lambda path: save(path, "leese = 20"), Path.unlink])
def test_a_broken_edit_is_logged_once_and_the_last_good_policy_stays(path, watched, caplog, damage):
    damage(path)
    assert [watched.current().lease for _ in range(5)] == [10] * 5
    (logged,) = (record for record in caplog.records if record.levelno == logging.ERROR)
    assert str(path) in logged.getMessage()
    save(path, "lease = 20")
    assert watched.current().lease == 20


def test_a_file_that_an_editor_has_just_emptied_is_not_taken(path, watched, monkeypatch):
    save(path, "")
    assert watched.current().lease == 10
    save(path, "lease = 15")
    with monkeypatch.context() as patch:
        patch.setattr(source, "read_policy", lambda path: save(path, "") or read_policy(path))
        assert watched.current().lease == 10
    save(path, "lease = 20")
    assert watched.current().lease == 20
