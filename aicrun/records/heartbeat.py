"""Telling from another host whether a process is still there: it keeps touching a file."""

from pathlib import Path

from aicrun import trace
from aicrun.records import identity, nfs

EVERY, SILENCE = 6, 30


def beat(path: Path) -> None:
    with trace.ignoring(OSError):
        path.touch()


def has_stopped(path: Path, silence: float = SILENCE) -> bool | None:
    """By the file server's clock. None where that cannot be known, as for a process that never beat."""
    with trace.ignoring(OSError):
        if status := nfs.status(path):
            return nfs.server_time(path.parent) - status.st_mtime > silence
    return None


def stopped_before_boot(beats: Path, made: Path) -> bool:
    """This tells a reboot from a second machine of the same name. The file `made` stands in for a first beat."""
    last = beats if nfs.exists(beats) else made
    return bool(has_stopped(last, max(SILENCE, identity.uptime())))
