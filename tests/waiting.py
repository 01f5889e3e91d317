import time


def until(condition, timeout=60, explain=lambda: ""):
    """Returns what the condition gave. The limit only keeps a failure from hanging: it measures nothing."""
    deadline, delay = time.monotonic() + timeout, 0.01
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s: {explain()}"
        time.sleep(delay)
        delay = min(delay * 1.5, 0.2)
    return result
