"""The user's end of a shell or step: what is typed or piped in, and the size of the window."""

import os
import signal
import termios
import threading
import time
import tty
from typing import Any

from aicrun import messages, trace, waiting
from aicrun.client.viewer import Viewer
from aicrun.runs.steps import Screen

_BLOCK = 1 << 16
_LOOK_EVERY = 0.2


class Keyboard:
    """It takes the terminal only once the shell starts. Until then ssh may prompt, and Ctrl-C cancels."""

    def __init__(self, view: Viewer, *, takes_terminal: bool) -> None:
        self.view = view
        has_terminal = takes_terminal and os.isatty(0) and os.isatty(1)
        self.screen = Screen(os.environ.get("TERM", "dumb"), *_size()) if has_terminal else None
        self._position, self._is_at_end = 0, False
        self._modes: list[Any] | None = None
        self._has_begun = False
        view.handlers["started"] = lambda _: self._begin()

    def __enter__(self) -> "Keyboard":
        return self

    def __exit__(self, *_: object) -> None:
        if self._modes:
            messages.redirect(messages.to_stderr)
            with trace.ignoring(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, self._modes)

    def _begin(self) -> None:
        if self._is_at_end:  # the last connection may have lost that news
            self.view.feed("keys", b"%d " % self._position)
        if self._has_begun:
            return
        self._has_begun = True
        if self.screen:
            self._modes = termios.tcgetattr(0)
            tty.setraw(0, termios.TCSADRAIN)
            messages.redirect(_in_raw_mode)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        size = self.screen and self.screen[1:]
        while not self._is_at_end:
            if size and size != _size():
                size = _size()
                self._feed("size", b"%d %d" % size)
            if waiting.ready(0, _LOOK_EVERY):
                typed = b""
                with trace.ignoring(OSError):
                    typed = os.read(0, _BLOCK)
                if not typed and self.screen:  # the terminal has gone
                    signal.raise_signal(signal.SIGHUP)
                self._feed("keys", b"%d %s" % (self._position, typed))
                self._position, self._is_at_end = self._position + len(typed), not typed

    def _feed(self, kind: str, data: bytes) -> None:
        while not self.view.feed(kind, data):
            time.sleep(_LOOK_EVERY)


def _size() -> tuple[int, int]:
    with trace.ignoring(OSError):
        columns, rows = os.get_terminal_size(1)
        return rows, columns
    return 0, 0


def _in_raw_mode(level: str, text: str) -> None:
    for line in messages.printable(f"aicrun: {text}").splitlines():
        messages.write_line(f"\r{line}\r")
