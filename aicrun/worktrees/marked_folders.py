"""Directories that aicrun makes and may later delete. A marker inside is the proof that it made them."""

import os
from pathlib import Path

from aicrun import fs, installation, trace
from aicrun.errors import Refusal
from aicrun.records import nfs
from aicrun.worktrees import trees

MARKER = ".aicrun"


def make(path: Path, owner: str) -> None:
    """Idempotent, also among concurrent callers: the marker is in place before the name is."""
    if not nfs.exists(path):
        draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
        draft.mkdir(parents=True)
        (draft / MARKER).write_text(owner)
        try:
            draft.rename(path)
        except OSError:
            (draft / MARKER).unlink()
            draft.rmdir()
    if not is_marked(path, owner) and _is_purged(path):
        fs.publish_with_folder(path / MARKER, owner.encode(), 0o644)
    if not is_marked(path, owner):
        raise Refusal(f"{path} exists, and aicrun did not make it.")
    with trace.ignoring(OSError):
        installation.touch_if_old(path / MARKER, (path / MARKER).stat())


def _is_purged(path: Path) -> bool:
    """A purge takes the files, the marker too, and leaves the folders. With no file in it, nothing is at stake."""
    is_own = path.is_dir() and not path.is_symlink() and path.stat().st_uid == os.getuid()
    return is_own and all(entry.is_dir(follow_symlinks=False) for entry in trees.walk(path))


def is_marked(path: Path, owner: str) -> bool:
    with trace.ignoring(OSError, ValueError):
        marker = path / MARKER
        return nfs.exists(marker) and not (path.is_symlink() or marker.is_symlink()) and nfs.text(marker) == owner
    return False


def remove(path: Path, owner: str) -> str | None:
    """Returns the trouble, if any. The marker goes last, so that another try can prove ownership again."""
    if nfs.is_absent(path):
        return None
    if not is_marked(path, owner) or path.lstat().st_uid != os.getuid():
        with trace.ignoring(OSError):
            path.rmdir()  # the very last step of an earlier try
            return None
        raise Refusal(f"will not remove {path}: it lacks the mark that aicrun gave it.")
    return empty_and_remove(path, last=MARKER)


def empty_and_remove(path: Path, *, last: str) -> str | None:
    """For a directory whose ownership the caller has proven by the file `last`."""
    if points := fs.mounts_under(path):
        return f"{points[0]} is a mount point"
    try:
        if trouble := trees.empty(path, sparing=last):
            return trouble
        (path / last).unlink(missing_ok=True)
        path.rmdir()
    except FileNotFoundError:
        pass
    except OSError as error:
        return f"{error.filename}: {error.strerror}"
    return None
