"""Traces of real load: recording them, reading them, and replaying them on a virtual clock."""
