"""A full disk. It is often full for a moment only, so a write that matters waits a little."""

import errno
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from aicrun import trace, waiting

T = TypeVar("T")
PATIENCE = 10
_RESERVE, _RESERVE_BYTES = "reserve", 32 << 10

_full_since: float | None = None


def is_lacking(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def insist(write: Callable[[], T], where: object) -> T:
    """The patience is the whole process's, so that a disk which stays full is waited for only once."""
    global _full_since
    wait = None
    while True:
        try:
            result = write()
        except OSError as error:
            if not is_lacking(error):
                raise
            _full_since = _full_since or time.monotonic()
            if time.monotonic() - _full_since > PATIENCE or waiting.is_late():
                raise
        else:
            _full_since = None
            return result
        wait = wait or waiting.Wait(f"free space for {where}")
        time.sleep(0.1)
        wait.tick()


def reserve(folder: Path) -> None:
    """Room for a verdict, in case it is the command that fills the disk."""
    with trace.ignoring(OSError):
        (folder / _RESERVE).write_bytes(b"\xff" * _RESERVE_BYTES)


def release(folder: Path) -> None:
    with trace.ignoring(OSError):
        (folder / _RESERVE).unlink()
