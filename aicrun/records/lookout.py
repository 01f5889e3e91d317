"""Following a record at little cost to the file server.

Whoever writes to a run's record also touches the run's folder. A glance at that folder's time is one call to the
server, where a look at the files is about ten. Both grow rarer for as long as nothing happens.
"""

import contextlib
import threading
from collections.abc import Callable

from aicrun.clock import Clock
from aicrun.records import fresh
from aicrun.records.record import Record

_QUICKEST, _SLOWEST_AFTER = 0.05, 10
_LONGEST_UNLOOKED = 30


class Lookout:
    """Tells a polling loop when to look. `slowest` is the longest time between two glances."""

    def __init__(self, record: Record, clock: Clock, slowest: float = 1) -> None:
        self.folder, self.clock, self.slowest = record.run_folder, clock, slowest
        self._stirred = self._looked = self._next_glance = clock.now()
        self._stamp: int | None = None
        self._is_noticed = threading.Event()

    @property
    def quiet_for(self) -> float:
        return self.clock.now() - self._stirred

    @property
    def pause(self) -> float:
        """Until the next glance."""
        return max(self._next_glance - self.clock.now(), 0)

    def is_due(self) -> bool:
        """After True, the caller must look."""
        if is_noticed := self._is_noticed.is_set():
            self._is_noticed.clear()
        elif self.pause:
            return False
        stamp = fresh.stamp(self.folder)
        if stamp != self._stamp or stamp is None:
            self._stamp, self._stirred = stamp, self.clock.now()
        self._next_glance = self.clock.now() + max(self.slowest * min(self.quiet_for / _SLOWEST_AFTER, 1), _QUICKEST)
        # A coarse clock can hide a change, so there are looks without a cause.
        is_overdue = self.clock.now() - self._looked >= min(self.quiet_for * 0.75, _LONGEST_UNLOOKED)
        if is_noticed or is_overdue:
            self.note_look()
        return is_noticed or is_overdue

    def note_look(self) -> None:
        self._looked = self.clock.now()

    def rest(self) -> None:
        self.clock.wait(self._is_noticed, self.pause)

    def listening(
        self, wake: Callable[[], None] = lambda: None, *, contents: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Within this block, what this host writes is seen at once. `wake` is for one who does not wait in `rest`."""
        from aicrun.records import changes

        def notice() -> None:
            self._is_noticed.set()
            wake()

        return changes.reported(self.folder, notice, contents=contents)
