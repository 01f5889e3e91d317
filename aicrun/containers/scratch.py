"""The user's private folders on a node's own disks."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from aicrun import trace
from aicrun.errors import Refusal


def homes(places: Iterable[str]) -> list[Path]:
    return [Path(place, f"aicrun-{os.getuid()}") for place in places]


def claim(home: Path) -> None:
    home.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(home):
        raise Refusal(f"{home} is not a private directory of yours")


def names_in(home: Path) -> list[str]:
    """Nothing, unless it is the user's own."""
    with trace.ignoring(OSError):
        return os.listdir(home) if _is_private(home) else []
    return []


def _is_private(home: Path) -> bool:
    status = home.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
