"""Following a record at little cost to the file server.

Whoever writes to a run's record also touches the run's folder. To poll that folder's time is one call to the server,
where to read the files is about ten. Both grow rarer for as long as nothing happens. Of this host's own writes, the
kernel can tell at once.
"""

import contextlib
import fcntl
import os
import signal
import struct
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from aicrun import trace
from aicrun.clock import Clock
from aicrun.records import nfs
from aicrun.records.record import Record

_F_SETOWN_EX, _F_OWNER_TID = 15, 0
_SIGNAL = signal.SIGURG  # another thread that gets it ignores it
_NAMES, _CONTENTS = fcntl.DN_ATTRIB | fcntl.DN_CREATE | fcntl.DN_RENAME, fcntl.DN_MODIFY
_LEAST_GAP = 0.01
_QUICKEST, _SLOWEST_AFTER = 0.05, 10
_LONGEST_UNREAD = 30


class ChangeDetector:
    """What tells a polling loop when to read a record.

    `slowest` is the longest time between two polls of its folder.
    """

    def __init__(self, record: Record, clock: Clock, slowest: float = 1) -> None:
        self.folder, self.clock, self.slowest = record.run_folder, clock, slowest
        self._changed_at = self._looked = self._next_poll = clock.now()
        self._stamp: int | None = None
        self._is_noticed = threading.Event()

    @property
    def quiet_for(self) -> float:
        """The seconds since the last change."""
        return self.clock.now() - self._changed_at

    @property
    def pause(self) -> float:
        """The seconds until the next poll."""
        return max(self._next_poll - self.clock.now(), 0)

    def is_due(self) -> bool:
        """Return whether the record may have changed. After True, the caller must read it."""
        if is_noticed := self._is_noticed.is_set():
            self._is_noticed.clear()
        elif self.pause:
            return False
        stamp = nfs.stamp(self.folder)
        if stamp != self._stamp or stamp is None:
            self._stamp, self._changed_at = stamp, self.clock.now()
        self._next_poll = self.clock.now() + max(self.slowest * min(self.quiet_for / _SLOWEST_AFTER, 1), _QUICKEST)
        # A coarse clock can hide a change, so there are looks without a cause.
        is_overdue = self.clock.now() - self._looked >= min(self.quiet_for * 0.75, _LONGEST_UNREAD)
        if is_noticed or is_overdue:
            self.note_look()
        return is_noticed or is_overdue

    def note_look(self) -> None:
        """Note that the caller has just read the record."""
        self._looked = self.clock.now()

    def rest(self) -> None:
        """Sleep until the next poll, or until this host writes to the record."""
        self.clock.wait(self._is_noticed, self.pause)

    def listening(
        self, wake: Callable[[], None] = lambda: None, *, contents: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Notice this host's writes at once within the block. `wake` is for a caller that does not wait in `rest`."""

        def notice() -> None:
            self._is_noticed.set()
            wake()

        return _dnotify(self.folder, notice, contents=contents)


@contextlib.contextmanager
def _dnotify(folder: Path, action: Callable[[], None], *, contents: bool) -> Iterator[None]:
    """Call `action` from a thread when this host changes the folder, if the kernel and the file system can tell.

    This is dnotify. With inotify each run would use up some of the 128 instances that all of a user's programs share.
    """
    is_over = threading.Event()

    def listen() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with trace.ignoring(OSError), _directed_to_this_thread(folder) as descriptor:
            while not is_over.is_set():
                fcntl.fcntl(descriptor, fcntl.F_NOTIFY, _NAMES | _CONTENTS if contents else _NAMES)
                action()  # each request is good for one signal, so this also covers what came before it was renewed
                time.sleep(_LEAST_GAP)
                signal.sigwait([_SIGNAL])

    threading.Thread(target=listen, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


@contextlib.contextmanager
def _directed_to_this_thread(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.fcntl(descriptor, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, threading.get_native_id()))
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, _SIGNAL)
        yield descriptor
    finally:
        os.close(descriptor)
