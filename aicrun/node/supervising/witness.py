"""Learning who else has got a signal. The kernel does not say whether it was sent to one process, a group, or all."""

import os
import re
import signal
import threading
import time

from aicrun import fs, programs, trace
from aicrun.records.identity import Process

OWN_GROUP = 0
SAME_SENDING = 0.5  # seconds within which one sender reaches both a witness and exec


class Witness:
    """An idle program in some process group. It blocks every signal, so each stays pending where /proc shows it."""

    def __init__(self, group: int, program: str = "cat") -> None:
        self._group, self._program = group, program
        self._seen = 0  # a bit for each signal
        self._since: float | None = None  # when a signal was first found that nobody has asked about
        self._start()

    def has_seen(self, number: int) -> bool:
        """Since the last time that this was asked."""
        if pending := self._pending():  # nothing clears those, so another takes its place
            self._seen |= pending
            self.dismiss()
            self._start()
        bit = 1 << number - 1
        found, self._seen, self._since = self._seen & bit, self._seen & ~bit, None
        return bool(found)

    def forget_old_signals(self) -> None:
        """Drop the signals that have not come to exec as well, or they would be mistaken for its next one."""
        if self._since is None:
            self._since = time.monotonic() if self._seen or self._pending() else None
        elif time.monotonic() - self._since > SAME_SENDING:
            self._seen, self._since = 0, None
            self.dismiss()
            self._start()

    def dismiss(self) -> None:
        os.close(self._lifeline)
        if self._process:
            programs.called.discard(self._process.pid)
            if self._process.alive():
                self._process.signal(signal.SIGKILL)
                os.waitpid(self._process.pid, 0)

    def _start(self) -> None:
        self._process = None
        reader, self._lifeline = os.pipe()
        streams = [(os.POSIX_SPAWN_DUP2, reader, stream) for stream in (0, 1, 2)]
        with trace.ignoring(OSError):  # then it sees nothing
            argv, blocked = [self._program], signal.valid_signals()
            path = programs.find(self._program, os.defpath) or self._program
            pid = os.posix_spawn(path, argv, {}, file_actions=streams, setpgroup=self._group, setsigmask=blocked)
            programs.called.add(pid)
            self._process = Process.of(pid)
        os.close(reader)

    def _pending(self) -> int:
        with trace.ignoring(OSError):
            if self._process and self._process.alive():
                found = re.search(rb"ShdPnd:\s*(\w+)", fs.read(f"/proc/{self._process.pid}/status"))
                return int(found[1], 16) if found else 0
        return 0


class WitnessStarter:
    """Puts a witness into the command's group before the command starts, or an early Ctrl-C would go unseen.

    It works from a thread, since Popen returns only once the command has started.
    """

    def __init__(self) -> None:
        self._witness: Witness | None = None
        (self._asked, self._ask), (self._answered, self._answer) = os.pipe(), os.pipe()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def await_witness(self) -> None:
        """In the command's process, which leads its group by now."""
        os.close(self._answer)  # so that our parent's death ends the wait
        os.write(self._ask, b"%d" % os.getpid())
        os.read(self._answered, 1)

    def finish(self) -> Witness | None:
        os.close(self._ask)
        self._thread.join()
        for descriptor in (self._asked, self._answered, self._answer):
            os.close(descriptor)
        return self._witness

    def _serve(self) -> None:
        while group := os.read(self._asked, 16):
            if self._witness:  # the first try has failed
                self._witness.dismiss()
            self._witness = Witness(int(group))
            os.write(self._answer, b".")
