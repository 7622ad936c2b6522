"""Takes a live system from one store to another. Any step may be its last, and may be repeated."""
