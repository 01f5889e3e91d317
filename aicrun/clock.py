"""Time, as the code of a run's life cycle sees it. The simulation has a clock of its own."""

import threading
import time
from collections.abc import Callable

from aicrun import waiting


class Clock:
    """This host's."""

    def now(self) -> float:
        """For measuring within one process."""
        return time.monotonic()

    def wall(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
        waiting.note_progress()

    def wait(self, event: threading.Event, seconds: float) -> None:
        """Sleeps, until the event at the latest."""
        event.wait(seconds)
        waiting.note_progress()

    def alarm(self, seconds: float, action: Callable[[], None]) -> Callable[[], None]:
        """From a thread, unless what this returns is called first."""
        timer = threading.Timer(seconds, action)
        timer.daemon = True
        timer.start()
        return timer.cancel

    def every(self, seconds: float, action: Callable[[], None]) -> None:
        """For the rest of this process's life, and from a thread, so that no slow call holds it up."""

        def repeat() -> None:
            while True:
                time.sleep(seconds)
                action()

        threading.Thread(target=repeat, daemon=True).start()


class Timer:
    """Tells a polling loop when something is due again: every `seconds`, and the first time after `first`."""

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
