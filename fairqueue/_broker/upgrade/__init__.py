"""Runs beside layout 1, and moves its work into layout 2. Nothing else knows layout 1's records.

`docs/how-to/upgrade.md` says what holds meanwhile.
"""
