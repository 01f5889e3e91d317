"""Signals, as something to wait for."""

import os
import signal
import subprocess
import threading
from collections.abc import Iterable

from aicrun import trace, waiting
from aicrun.schedulers.base import RUN_CANCELLED

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
INTERRUPTED = 128 + signal.SIGINT


def as_shells_expect(code: int) -> int:
    """For a process that has had a SIGINT. After Ctrl-C, a shell's loop stops only if its child has died of that."""
    if code == INTERRUPTED and os.getsid(0) != os.getpid():
        with trace.ignoring(OSError), open("/dev/tty") as terminal:
            if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                return -signal.SIGINT
    return code


def pass_on_to(child: "subprocess.Popen[bytes]", numbers: Iterable[int]) -> None:
    """For a shim that has to stay, though its caller takes it for the real program."""
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: child.send_signal(number))


class Signals:
    """A signal only writes to a pipe, so no handler ever interrupts a write-ahead or a teardown."""

    def __init__(self) -> None:
        self._wakeups, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._unread: list[int] = []
        self._lock = threading.Lock()
        self.catch(ENDING)

    def catch(self, numbers: Iterable[int]) -> None:
        """One that the caller has ignored, as nohup does, stays ignored. Without SIGCHLD we could not wait."""
        for number in numbers:
            if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)

    def wait(self, seconds: float) -> list[int]:
        """Those that have come, as soon as there are any."""
        if not self._unread:
            waiting.ready(self._wakeups, seconds)
        with self._lock:
            self._read()
            come, self._unread = self._unread, []
        return come

    def wake(self) -> None:
        """From another thread: makes `wait` return, with no signal."""
        self.deliver(0)

    def deliver(self, number: int) -> None:
        """Pass on a signal that another thread has received."""
        with trace.ignoring(BlockingIOError):
            os.write(self._writer, bytes([number]))

    def peek(self) -> list[int]:
        """For another thread. The kernel hands a signal to the main one even if that is stuck, until a mask changes."""
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [*ENDING, RUN_CANCELLED])
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        with self._lock:
            self._read()
            return list(self._unread)

    def _read(self) -> None:
        if waiting.ready(self._wakeups, 0):
            self._unread += filter(None, os.read(self._wakeups, 256))
