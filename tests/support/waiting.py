import time


def wait_for(condition, timeout=30, what=None):
    """The condition's first true value."""
    gives_up_at = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > gives_up_at:
            raise AssertionError(f"gave up after {timeout}s on: {what or condition}")
        time.sleep(0.02)
    return value
