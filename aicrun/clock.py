"""Time, as the code of a run's life cycle sees it, and timers for polling loops."""

import threading
import time
from collections.abc import Callable

from aicrun import waiting


class Clock:
    """This host's clock. The simulation puts one of its own in its place."""

    def now(self) -> float:
        """Return the monotonic time, for measuring within one process."""
        return time.monotonic()

    def wall(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
        waiting.note_progress()

    def wait(self, event: threading.Event, seconds: float) -> None:
        """Sleep for that long, or until the event is set."""
        event.wait(seconds)
        waiting.note_progress()

    def alarm(self, seconds: float, action: Callable[[], None]) -> Callable[[], None]:
        """Call the action from a thread after that long. Return a function that calls it off."""
        timer = threading.Timer(seconds, action)
        timer.daemon = True
        timer.start()
        return timer.cancel

    def every(self, seconds: float, action: Callable[[], None]) -> None:
        """Call the action at that interval for the rest of this process's life, from a thread that nothing holds up."""

        def repeat() -> None:
            while True:
                time.sleep(seconds)
                action()

        threading.Thread(target=repeat, daemon=True).start()


class Timer:
    """An interval by which a polling loop does something every `seconds`, and for the first time after `first`."""

    def __init__(self, seconds: float, clock: Clock | None = None, *, first: float | None = None) -> None:
        self._seconds, self._clock = seconds, clock or Clock()
        self.restart(first)

    def is_due(self) -> bool:
        """Return whether the time has come. If it has, the next interval begins."""
        if self._clock.now() < self.due:
            return False
        self.restart()
        return True

    def restart(self, seconds: float | None = None) -> None:
        """Begin the next interval now. `seconds` gives this one another length."""
        self.due = self._clock.now() + (self._seconds if seconds is None else seconds)
