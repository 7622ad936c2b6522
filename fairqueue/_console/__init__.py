"""The console's pages and changes. It needs the `console` extra; `web/_console.py` mounts it."""
