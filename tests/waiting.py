import time


def until(condition, timeout=60, explain=lambda: ""):
    """Returns what the condition gave. The limit only keeps a failure from hanging: it measures nothing."""
    deadline, delay = time.monotonic() + timeout, 0.01
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"still waiting after {timeout} s: {explain()}"
        # A costly look is repeated less often, or the waiting would take the cores from what it waits for.
        time.sleep(max(delay, min(2 * (time.monotonic() - began), 0.7)))
        delay = min(delay * 1.5, 0.2)
