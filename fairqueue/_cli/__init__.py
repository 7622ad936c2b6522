"""The `fairqueue` command."""
