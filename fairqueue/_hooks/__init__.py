"""fairqueue's whole hold on Celery, kombu and billiard.

Every method of theirs that is replaced, and every private name that is used, is in this folder.
Each module lists its hooks with their reasons, `check.py` looks for them at start, and each has a
test of its behaviour, marked `hook`. What the hooks do is decided elsewhere, and passed in.
"""
