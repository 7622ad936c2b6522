import pytest

from tests.move.moving import beside
from tests.support.virtual import shared_server, world  # noqa: F401


@pytest.fixture
def other(world):  # noqa: F811
    """Another database of the same server."""
    made = beside(world, world.url.rsplit("/", 1)[0] + "/1")
    yield made
    made.close()


@pytest.fixture
def sharded(world, cluster):  # noqa: F811
    made = beside(world, f"{cluster.url}?shards=3")
    yield made
    made.close()
