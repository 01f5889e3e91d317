"""Copying the command's output to its log. Trouble with the log never reaches the command."""

import fcntl
import os
import threading
import time

from aicrun import messages, text, trace, waiting
from aicrun.records import space

CHUNK = 1 << 20
MAX_BACKLOG = 64 << 20
_RETRY_EVERY = 0.25


class Relay:
    """What the disk does not take is held back, and written when there is room again."""

    def __init__(self, descriptor: int) -> None:
        self._log = os.dup(descriptor)  # the watchdog lets go of the stream itself, and may have to relay in our place
        self._outlet, self.inlet = os.pipe()
        os.set_blocking(self._outlet, False)
        with trace.ignoring(OSError):
            fcntl.fcntl(self.inlet, fcntl.F_SETPIPE_SZ, CHUNK)
        self._backlog, self._lost = bytearray(), 0
        self._trouble: tuple[str, float] | None = None
        self._lock = threading.Lock()
        self.taken = 0  # bytes
        self._relaying = 0  # the process in which the thread runs

    def start(self) -> None:
        if self._relaying == os.getpid():
            return
        self._relaying = os.getpid()
        self._lock = threading.Lock()  # after a fork, the old one may be held for good
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def is_held_up(self) -> bool:
        """By whoever reads the output, and so through no fault of the command's."""
        return bool(self._backlog) and self._trouble is None

    def flush(self) -> None:
        """For when the command is gone. Something outside the run may still write, so this takes one pipeful."""
        with self._lock:
            self._take()
            with trace.ignoring(OSError):
                space.insist(self._write, "the log")
            if self._backlog:
                self._lost += len(self._backlog)
                self._backlog.clear()
            self._report()

    def _run(self) -> None:
        while True:
            waiting.ready(self._outlet, _RETRY_EVERY if self._backlog else None)
            with self._lock, trace.ignoring(OSError):
                self._take()
                self._write()
                self._report()

    def _take(self) -> None:
        with trace.ignoring(BlockingIOError):
            data = os.read(self._outlet, CHUNK)
            self.taken += len(data)
            if len(self._backlog) < MAX_BACKLOG:
                self._backlog += data
            else:
                self._lost += len(data)

    def _write(self) -> None:
        try:
            while self._backlog:
                del self._backlog[: os.write(self._log, self._backlog)]
        except OSError as error:
            self._trouble = self._trouble or (error.strerror or "an error", time.monotonic())
            raise

    def _report(self) -> None:
        if self._trouble:
            why, since = self._trouble
            outcome = f"{self._lost:,} bytes of it are lost." if self._lost else "Nothing of it is lost."
            messages.warn(
                f"the log could not be written for {text.duration(time.monotonic() - since)}: {why}.", outcome
            )
            self._trouble, self._lost = None, 0
