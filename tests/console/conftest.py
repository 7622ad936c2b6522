from tests.cli.desk import desk  # noqa: F401
from tests.console.reader import reader  # noqa: F401
