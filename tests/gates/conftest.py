from tests.support.virtual import shared_server, world  # noqa: F401
