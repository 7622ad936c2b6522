"""Limiters and resource slots for any code, and the governor of adaptive limits."""
