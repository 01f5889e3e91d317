"""Making what containers wrote, as root or any other user, ours to remove."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from aicrun import fs, trace
from aicrun.containers import daemon, removal, squash
from aicrun.containers.engine import Engine
from aicrun.errors import AicrunError
from aicrun.worktrees import folders


def remove(path: Path, owner: str, engines: Iterable[Engine] | None = None) -> str | None:
    """Remove a marked folder, with the help of these engines or the installed ones. Return the trouble, if any."""
    trouble = folders.remove(path, owner)
    if trouble and reclaim(path, Engine.installed() if engines is None else engines):
        return folders.remove(path, owner)
    return trouble


def reclaim(tree: Path, engines: Iterable[Engine]) -> bool:
    """Take back other users' files in a tree that is proven to be ours, and return whether there were any."""
    if fs.mounts_under(tree) or not any(_foreign(tree)):
        return False
    for engine in engines:
        with trace.ignoring(AicrunError, OSError):  # the caller reports what it then cannot remove
            removal.reclaim(engine, str(tree))
            if daemon.acts_as_root(engine):
                _open_foreign_folders(tree, engine)
    return True


def _open_foreign_folders(tree: Path, engine: Engine) -> None:
    """Open other users' folders as those users, since a squashed root cannot chown. Each may then show more of them."""
    tried: set[Path] = set()
    while True:
        closed = {path: status.st_uid for path, status in _foreign(tree) if _is_closed(status) and path not in tried}
        if not closed:
            return
        tried |= set(closed)
        for folder in {parent for path in closed for parent in path.parents if parent.is_relative_to(tree)}:
            with trace.ignoring(PermissionError):  # its owner, who must get through ours, opens it below
                folder.chmod(folder.stat().st_mode | stat.S_IROTH | stat.S_IXOTH)
        for owner in set(closed.values()):
            squash.open_folders(engine, str(tree), owner)


def _is_closed(status: os.stat_result) -> bool:
    return stat.S_ISDIR(status.st_mode) and stat.S_IMODE(status.st_mode) & 0o1777 != 0o777


def _foreign(tree: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for entry in folders.walk(tree):
        with trace.ignoring(OSError):  # it has gone, or lies in a closed folder
            if (status := entry.stat(follow_symlinks=False)).st_uid != os.getuid():
                yield Path(entry.path), status
