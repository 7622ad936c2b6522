from tests.cli.desk import desk  # noqa: F401
