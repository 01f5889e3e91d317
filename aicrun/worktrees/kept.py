"""Keeping worktrees that hold results: telling whether a job has changed one, and removing it when its time is up.

A kept tree needs no record. Its folder's time says when it was kept, and its marker's time when it may go. So keeping
one writes no data, and works on a full disk.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from aicrun import fs, text, trace, waiting
from aicrun.errors import AicrunError
from aicrun.probe import user_name
from aicrun.records import files, nfs
from aicrun.settings import Settings
from aicrun.worktrees import folders, reclaiming
from aicrun.worktrees.folders import MARKER

_BASELINE = ".baseline"
# These are aicrun's own files, and what even a question to git writes. A commit shows in HEAD or in a ref.
_NO_RESULT = re.compile(r"^\.(baseline$|pin-|tmp/)|/\.git/(modules/.*/)?(index$|FETCH_HEAD$|objects/|lfs/|hooks/)")

_FOLDER = "kept"


def folder(settings: Settings) -> Path:
    """Return the folder for kept trees. It is on the file system of the live ones, so that a rename reaches it."""
    state, live = settings.path("state_dir"), settings.path("worktree_dir", "worktrees")
    if settings.worktree_dir or fs.mount_of(live) != fs.mount_of(state):
        return live / f"{_FOLDER}-{text.slug(user_name())}"  # colleagues may share a worktree_dir
    return state / _FOLDER


def keep(tree: Path, target: Path, seconds: float) -> None:
    """Move a tree that the caller has proven to be ours, and close it to others."""
    tree.chmod(0o700)
    os.utime(tree)
    expiry = tree.stat().st_mtime + seconds  # by the file server's clock
    os.utime(tree / MARKER, (expiry, expiry))
    target.parent.mkdir(exist_ok=True)
    tree.rename(target)


def expired(settings: Settings, older_than: float | None = None) -> Iterator[Path]:
    """Yield the user's kept trees whose time is up, and those that were kept more than `older_than` seconds ago."""
    for home in sorted({folder(settings), settings.path("state_dir") / _FOLDER}):
        yield from expired_in(home, older_than)


def expired_in(home: Path, older_than: float | None = None) -> Iterator[Path]:
    """Yield what `expired` would, from one folder of kept trees."""
    ours = [home / name for name in files.names(home) if _owner(home / name)]
    now = nfs.server_time(home) if ours else 0
    for path in ours:
        with trace.ignoring(FileNotFoundError):  # another run is removing it
            is_old = older_than is not None and path.stat().st_mtime <= now - older_than
            if is_old or (path / MARKER).stat().st_mtime <= now:
                yield path


def remove(path: Path) -> str | None:
    """Remove a kept tree, and return the trouble, if any."""
    owner = _owner(path)
    return reclaiming.remove(path, owner) if owner else None


def remove_expired(settings: Settings) -> None:
    """Remove the kept trees whose time is up. Any trouble is left for `cleanup --orphans` to report."""
    with trace.ignoring(AicrunError, OSError):
        for path in expired(settings):
            remove(path)


def _owner(path: Path) -> str | None:
    """Return the marker's text if it names this very folder. A tree that the user has copied or renamed is theirs."""
    owner = nfs.text(path / MARKER)
    run = re.fullmatch(r"(?:worktree|home) of (\S+) (\w+)", owner)
    if run and re.fullmatch(rf"{re.escape(run[1][:200])}-{run[2]}(-\d+)?", path.name):
        with trace.ignoring(FileNotFoundError):
            if folders.is_marked(path, owner) and path.lstat().st_uid == os.getuid():
                return owner
    return None


def record_baseline(tree: Path) -> None:
    """Note each file of a new tree, for `has_changed` to compare with. That way no two clocks are ever compared."""
    fs.publish(tree / _BASELINE, b"\n".join(_fingerprints(tree, [])))


def has_changed(tree: Path) -> bool:
    """Return whether a file is new or different. Without a baseline, nobody has asked for the tree to be watched."""
    baseline = tree / _BASELINE
    if nfs.is_absent(baseline):
        return False
    known = set(baseline.read_bytes().split())
    unreadable: list[OSError] = []
    return any(fingerprint not in known for fingerprint in _fingerprints(tree, unreadable)) or bool(unreadable)


def _fingerprints(tree: Path, unreadable: list[OSError]) -> Iterator[bytes]:
    may_be_stale = fs.mount_of(tree).may_be_remote
    for entry in folders.walk(tree, unreadable):
        name = entry.path.removeprefix(f"{tree}/")
        if entry.is_dir(follow_symlinks=False) or _NO_RESULT.search(name):
            continue
        waiting.note_progress()
        try:
            opened = nfs.status(Path(entry.path)) if may_be_stale and entry.is_file(follow_symlinks=False) else None
            status = opened or entry.stat(follow_symlinks=False)
        except OSError as error:
            unreadable.append(error)
            continue
        facts = f"{status.st_mode} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {name}"
        yield hashlib.blake2b(os.fsencode(facts), digest_size=8).hexdigest().encode()
