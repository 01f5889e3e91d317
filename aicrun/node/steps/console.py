"""A step's standard streams: files in its folder, and a terminal or pipe that its client feeds."""

import fcntl
import os
import struct
import termios
import threading

from aicrun import trace, waiting
from aicrun.errors import AicrunError
from aicrun.records import nfs
from aicrun.records.verdict import Verdict
from aicrun.runs.steps import Order, StepFolder

_POLL = 0.015
_BLOCK, _BACKLOG, _MOST_AT_LAST = 1 << 16, 1 << 20, 64


class Console:
    """On entry they become this process's own."""

    def __init__(self, step: StepFolder, order: Order) -> None:
        self.step, self.order = step, order
        self._log = _appending(step, "log")
        self._input: int | None = None  # our end
        self._terminal: int | None = None
        self._typed, self._is_at_end = bytearray(), False
        self._taken, self._has_gap = 0, False
        self._is_over = threading.Event()
        self._pump = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Console":
        if screen := self.order.screen:
            self._input = self._terminal = self._open_terminal()
            self._resize(screen.rows, screen.columns)
            os.environ["TERM"] = screen.kind
        else:
            os.dup2(self._log, 1)
            os.dup2(self._log if self.order.merged else _appending(self.step, "err"), 2)
            os.dup2(self._open_pipe() if self.order.reads else os.open(os.devnull, os.O_RDONLY), 0)
        if self._input is not None:
            os.set_blocking(self._input, False)
            self._pump.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._pump.is_alive():
            self._is_over.set()
            self._pump.join()
        for _turn in range(_MOST_AT_LAST):  # something in the background may go on writing
            if not self._show():
                break
        for descriptor in (1, 2):
            nfs.flush(descriptor)

    def trouble(self) -> Verdict | None:
        if self._has_gap:
            return Verdict.infrastructure("cancel", "cancelled: part of its input was lost with the connection")
        return None

    def _open_terminal(self) -> int:
        ours, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSCTTY, 0)
        for descriptor in (0, 1, 2):
            os.dup2(theirs, descriptor)
        return ours

    def _open_pipe(self) -> int:
        theirs, self._input = os.pipe()
        with trace.ignoring(OSError):
            fcntl.fcntl(theirs, fcntl.F_SETPIPE_SZ, _BACKLOG)
        os.register_at_fork(after_in_child=self._close_input)  # or the watchdog would keep the end from arriving
        return theirs

    def _close_input(self) -> None:
        ours, self._input = self._input, None
        if ours is not None:
            os.close(ours)

    def _run(self) -> None:
        while not self._is_over.is_set():
            with trace.ignoring(AicrunError, OSError):
                self._take_input()
            if self._terminal is None:
                self._is_over.wait(_POLL)
            elif waiting.ready(self._terminal, _POLL):
                self._show()

    def _take_input(self) -> None:
        if self._input is None:
            return
        for kind, data in self.step.take_input() if len(self._typed) <= _BACKLOG else ():
            if kind == "size":
                self._resize(*map(int, data.split()))
            else:
                self._add(*data.split(b" ", 1))
            if len(self._typed) > _BACKLOG:
                break
        while self._typed:
            del self._typed[: os.write(self._input, self._typed)]
        if self._is_at_end and self._terminal is None:
            self._close_input()

    def _add(self, position: bytes, data: bytes) -> None:
        """A person sees that keys were lost. A program must not go on as if it had read everything."""
        if self._terminal is None and int(position) != self._taken:
            self._has_gap = True
        elif not self._has_gap:
            self._typed += data
            self._taken += len(data)
            self._is_at_end = not data

    def _show(self) -> bool:
        """Whether the terminal had anything."""
        with trace.ignoring(OSError):
            if self._terminal is not None and (shown := os.read(self._terminal, _BLOCK)):
                os.write(self._log, shown)
                nfs.flush(self._log)
                return True
        return False

    def _resize(self, rows: int, columns: int) -> None:
        if self._terminal is not None:
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


def _appending(step: StepFolder, name: str) -> int:
    return os.open(step.path / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
