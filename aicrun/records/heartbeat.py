"""Telling from another host whether a process is still there: it keeps touching a file."""

from pathlib import Path

from aicrun import trace
from aicrun.records import fresh

EVERY, SILENCE = 3, 30


def beat(path: Path) -> None:
    with trace.ignoring(OSError):
        path.touch()


def has_stopped(path: Path) -> bool | None:
    """By the file server's clock. None where that cannot be known, as for a process that never beat."""
    with trace.ignoring(OSError):
        if status := fresh.status(path):
            return fresh.server_time(path.parent) - status.st_mtime > SILENCE
    return None
