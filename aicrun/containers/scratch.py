"""The user's private folders on a node's own disks."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from aicrun import trace
from aicrun.errors import Refusal


def homes(places: Iterable[str]) -> list[Path]:
    """Return the path of the user's folder in each of these places."""
    return [Path(place, f"aicrun-{os.getuid()}") for place in places]


def claim(home: Path) -> None:
    """Make the folder if it is missing, and refuse one that is not private to the user."""
    home.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(home):
        raise Refusal(f"{home} is not a private directory of yours")


def names_in(home: Path) -> list[str]:
    """Return the names in the folder, or none unless it exists and is private to the user."""
    with trace.ignoring(OSError):
        return os.listdir(home) if _is_private(home) else []
    return []


def _is_private(home: Path) -> bool:
    status = home.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
