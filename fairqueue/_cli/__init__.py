"""The `fairqueue` command. It parses arguments and prints results."""

from fairqueue._cli.group import main

__all__ = ["main"]
