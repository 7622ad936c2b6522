import pytest

from fairqueue import Policy
from fairqueue._celery.fleet.plan import fleet_commands

POLICY = Policy(queues={"bulk": {"patient": True, "concurrency": 2}})


def options(*given, policy=POLICY, queues=("celery",)):
    commands = fleet_commands("tasks", policy, queues, given)
    return {name: " ".join(words[words.index("worker") + 1 :]) for name, words in commands.items()}


@pytest.mark.parametrize("own", ["-c 8", "-c8", "--concurrency=8", "--autoscale 8,2", "-Q a", "-B"])
def test_the_urgent_pools_options_stay_its_own(own):
    assert options(*own.split(), "-linfo") == {
        "urgent": f"-n urgent@%h {own} -linfo",
        "patient-bulk": "-n patient-bulk@%h -Q bulk -c 2 -linfo",
    }


@pytest.mark.parametrize(("given", "ending"), [("blue@%h", ".blue@%h"), ("box", "@box")])
def test_a_given_node_name_is_made_distinct(given, ending):
    assert all(line.endswith(f"-n {name}{ending}") for name, line in options("-n", given).items())


def test_no_two_queues_share_a_node_name():
    policy = Policy(queues={name: {"patient": True} for name in ("urgent", "a@b", "a%b", "a_b")})
    names = options(policy=policy)
    assert len(names) == 5 and not {"@", "%"} & set("".join(names))


def test_an_app_with_only_patient_queues_has_no_urgent_pool():
    assert list(options(queues=["bulk"])) == ["patient-bulk"]
