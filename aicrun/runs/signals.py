"""Signals, as something to wait for."""

import os
import signal
from collections.abc import Iterable

from aicrun import waiting

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Signals:
    """A signal only writes to a pipe, so no handler ever interrupts a write-ahead or a teardown."""

    def __init__(self) -> None:
        self._wakeups, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self.catch(ENDING)

    def catch(self, numbers: Iterable[int]) -> None:
        """One that the caller has ignored, as nohup does, stays ignored. Without SIGCHLD we could not wait."""
        for number in numbers:
            if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)

    def wait(self, seconds: float) -> list[int]:
        """Those that have come, as soon as there are any."""
        if waiting.ready(self._wakeups, seconds):
            return list(os.read(self._wakeups, 256))
        return []
