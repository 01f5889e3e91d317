"""The file systems that this process sees."""

import os
import re
from pathlib import Path
from typing import NamedTuple

_LOCAL = {"btrfs", "devtmpfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "proc", "sysfs", "tmpfs", "xfs", "zfs"}


class FileSystem(NamedTuple):
    point: Path
    kind: str
    options: frozenset[str]

    @property
    def may_be_remote(self) -> bool:
        return self.kind not in _LOCAL


def table() -> list[FileSystem]:
    found = []
    with open("/proc/self/mountinfo", errors="surrogateescape") as lines:
        for line in lines:
            words = line.split()
            point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), words[4])
            kind = words[words.index("-") + 1]
            found.append(FileSystem(Path(point), kind, frozenset(f"{words[5]},{words[-1]}".split(","))))
    return found


def of(path: Path) -> FileSystem:
    """The one that holds the path, or would once it is made. Of several on one point, the last covers the others."""
    real = Path(os.path.realpath(path))
    above = [mount for mount in reversed(table()) if real.is_relative_to(mount.point)]
    return max(above, key=lambda mount: len(mount.point.parts), default=FileSystem(Path("/"), "", frozenset()))


def under(path: Path) -> list[Path]:
    real = os.path.realpath(path)
    return [mount.point for mount in table() if mount.point.is_relative_to(real)]
