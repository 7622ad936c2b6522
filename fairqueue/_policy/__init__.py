"""The policy: its units, its models, and the file that it is read from."""
