"""On real workers, members split their tenant's share, and do not add to it."""

from collections import Counter

import pytest

from tests.support import member_runs
from tests.support.member_runs import MEMBERS, TENANTS

pytestmark = pytest.mark.real_redis
TOLERANCE = 0.03


def unequal(shares, senders):
    """Those that are surely more than the tolerance from an equal share."""
    assert shares.keys() == senders.keys()
    equal = 1 / len(senders)
    return {
        name: share
        for name, share in shares.items()
        if not share.least - TOLERANCE <= equal <= share.most + TOLERANCE
    }


def test_a_tenants_share_does_not_grow_with_its_members(fleet):
    assert not unequal(member_runs.run(fleet, TENANTS, seconds=4), TENANTS)
    served = {(row["metadata"]["tenant"], row["metadata"]["member"]) for row in fleet.starts()}
    members = Counter(tenant for tenant, _ in served)
    assert (members["alone"], members["crowd"]) == (1, 50)
    assert members["churn"] > 50


def test_members_get_equal_time_whatever_their_tasks_lengths(fleet):
    assert not unequal(member_runs.run(fleet, MEMBERS, seconds=6), MEMBERS)


def test_such_backlogs_with_no_members_are_unequal(fleet):
    # Longer tasks, or on a busy machine the gaps between them would hide the difference.
    senders = {
        name: sender._replace(members=(None,), seconds=5 * sender.seconds)
        for name, sender in MEMBERS.items()
    }
    assert "long" in unequal(member_runs.run(fleet, senders, seconds=6), senders)
