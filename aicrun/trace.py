"""--debug: a line for each call, write, signal and ignored error, from every process of a run.

The lines go where that process's other messages go, and so they all reach the client.
"""

import os
import threading
import time
from types import TracebackType

from aicrun import messages, secrets

_VARIABLE = "AICRUN_DEBUG"
_LONGEST = 600

enabled = bool(os.environ.get(_VARIABLE))
_party = "client"  # which of a run's processes this is
_saying = threading.local()
_ignored: set[str] = set()


def enable() -> None:
    """Turn the trace on, also for the processes that this one starts."""
    global enabled
    enabled = True
    os.environ[_VARIABLE] = "1"


def set_party(name: str) -> None:
    """Name this process in the trace, as `exec` or `watchdog`."""
    global _party
    _party = name


def event(*words: object) -> None:
    """Trace one line. The words become text only if the trace is on."""
    if enabled:
        _say(" ".join(map(secrets.scrubbed, secrets.masked_words(map(str, words))))[:_LONGEST])


def failure(error: BaseException) -> None:
    """Trace the traceback of an error that is about to become a message or a verdict."""
    if enabled:
        import traceback

        _say(secrets.scrubbed("".join(traceback.format_exception(error)).rstrip()))


class ignoring:
    """A contextlib.suppress whose errors show in the trace. One that a poll repeats is shown once."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self.kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: TracebackType | None) -> bool:
        if not isinstance(error, self.kinds):
            return False
        if enabled and frames:
            place = f"{frames.tb_frame.f_globals['__name__']}:{frames.tb_lineno}"
            line = f"ignored at {place}: {type(error).__name__}: {error}"
            if line not in _ignored:
                _ignored.add(line)
                event(line)
        return True


def _say(text: str) -> None:
    if getattr(_saying, "now", False):  # writing the line has itself caused an event
        return
    _saying.now = True
    try:
        now = time.time()
        stamp = f"{time.strftime('%H:%M:%S', time.gmtime(now))}.{int(now % 1 * 1000):03}"
        messages.say("debug", f"{stamp} {_party}@{os.uname().nodename}[{os.getpid()}] {text}")
    finally:
        _saying.now = False
