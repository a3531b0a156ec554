"""Poll for a condition that another process or thread sets."""

import time


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result
