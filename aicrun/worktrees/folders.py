"""Making folders that aicrun may later delete, and deleting them safely. A marker inside proves that it made them.

Trees of any depth are walked and emptied here. The standard library's functions recurse, and give up at 1,000 levels.
"""

import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from aicrun import fs, installation, trace, waiting
from aicrun.errors import Refusal
from aicrun.records import nfs

_AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

MARKER = ".aicrun"


class _Level(NamedTuple):
    name: str
    status: os.stat_result
    remaining: list[str]


def make(path: Path, owner: str) -> None:
    """Make a marked folder, unless it exists. The marker is in place before the name is, so callers may race."""
    if not nfs.exists(path):
        draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
        draft.mkdir(parents=True)
        (draft / MARKER).write_text(owner)
        try:
            draft.rename(path)
        except OSError:  # another caller was quicker
            (draft / MARKER).unlink()
            draft.rmdir()
    if not is_marked(path, owner) and _is_purged(path):
        fs.publish_with_folder(path / MARKER, owner.encode(), 0o644)
    if not is_marked(path, owner):
        raise Refusal(f"{path} exists, and aicrun did not make it.")
    with trace.ignoring(OSError):  # a marker that ages is only purged sooner
        installation.touch_if_old(path / MARKER, (path / MARKER).stat())


def _is_purged(path: Path) -> bool:
    """Return whether this is our own folder, with no file in it. A purge takes the marker, and leaves the folders."""
    is_own = path.is_dir() and not path.is_symlink() and path.stat().st_uid == os.getuid()
    return is_own and all(entry.is_dir(follow_symlinks=False) for entry in walk(path))


def is_marked(path: Path, owner: str) -> bool:
    """Return whether the folder's marker names this owner. Neither may be a link."""
    with trace.ignoring(OSError, ValueError):  # a marker that cannot be read proves nothing
        marker = path / MARKER
        return nfs.exists(marker) and not (path.is_symlink() or marker.is_symlink()) and nfs.text(marker) == owner
    return False


def remove(path: Path, owner: str) -> str | None:
    """Remove a marked folder, and return the trouble, if any. The marker goes last, as the proof for another try."""
    if nfs.is_absent(path):
        return None
    if not is_marked(path, owner) or path.lstat().st_uid != os.getuid():
        with trace.ignoring(OSError):
            path.rmdir()  # the very last step of an earlier try
            return None
        raise Refusal(f"will not remove {path}: it lacks the mark that aicrun gave it.")
    return empty_and_remove(path, last=MARKER)


def empty_and_remove(path: Path, *, last: str) -> str | None:
    """Remove a folder whose ownership the caller has proven by the file `last`, and return the trouble, if any."""
    if points := fs.mounts_under(path):
        return f"{points[0]} is a mount point"
    try:
        if trouble := empty(path, sparing=last):
            return trouble
        (path / last).unlink(missing_ok=True)
        path.rmdir()
    except FileNotFoundError:  # another teardown was quicker
        pass
    except OSError as error:
        return f"{error.filename}: {error.strerror}"
    return None


def walk(top: Path, unreadable: list[OSError] | None = None) -> Iterator[os.DirEntry[str]]:
    """Yield all below `top`, following no link. Why a folder could not be listed is added to `unreadable`."""
    folders = [str(top)]
    while folders:
        entries = []
        try:
            with os.scandir(folders.pop()) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            if unreadable is not None and not isinstance(error, FileNotFoundError):
                unreadable.append(error)
        waiting.note_progress()
        yield from entries
        folders += [entry.path for entry in reversed(entries) if entry.is_dir(follow_symlinks=False)]


def empty(top: Path, *, sparing: str) -> str | None:
    """Remove all in `top` but one name, and return the first trouble. This works by descriptor, and follows no link."""
    here = os.open(top, _AS_FOLDER)
    levels = [_Level(str(top), os.fstat(here), [name for name in os.listdir(here) if name != sparing])]
    wait, trouble = waiting.Wait(f"the removal of {top}"), None
    try:
        while len(levels) > 1 or levels[0].remaining:
            wait.tick()
            is_done = not levels[-1].remaining
            if is_done:
                name = levels.pop().name
                if (above := _parent(here, levels[-1])) is None:
                    return f"{top}: a folder in it was moved meanwhile"
                here = above
            else:
                name = levels[-1].remaining.pop()
            try:
                if is_done:
                    _remove_folder(here, name)
                else:
                    here = _remove_or_enter(here, name, levels)
            except FileNotFoundError:
                continue
            except OSError as error:
                trouble = trouble or f"{_shortened([*(level.name for level in levels), name])}: {error.strerror}"
    finally:
        os.close(here)
    return trouble


def _remove_or_enter(here: int, name: str, levels: list[_Level]) -> int:
    """Remove a file or enter a folder, and return the descriptor of the folder to go on in."""
    status = os.stat(name, dir_fd=here, follow_symlinks=False)
    if not stat.S_ISDIR(status.st_mode):
        os.unlink(name, dir_fd=here)
        return here
    if status.st_mode & stat.S_IRWXU != stat.S_IRWXU:  # build tools leave read-only directories
        with trace.ignoring(OSError):  # others keep their rights: a squashed root may yet have to get through
            os.chmod(name, status.st_mode | stat.S_IRWXU, dir_fd=here)
    if not os.access(name, os.R_OK | os.X_OK, dir_fd=here):
        os.rmdir(name, dir_fd=here)  # another user's, which goes if it is empty
        return here
    below = os.open(name, _AS_FOLDER, dir_fd=here)
    try:
        levels.append(_Level(name, os.fstat(below), os.listdir(below)))
    except OSError:
        os.close(below)
        raise
    os.close(here)
    return below


def _parent(here: int, expected: _Level) -> int | None:
    """Go up one level, or return None if that is another folder than we came from. Only one is open at a time."""
    above = os.open("..", _AS_FOLDER, dir_fd=here)
    is_same = os.path.samestat(os.fstat(above), expected.status)
    os.close(here if is_same else above)
    return above if is_same else None


def _remove_folder(here: int, name: str) -> None:
    try:
        os.rmdir(name, dir_fd=here)
    except OSError as error:
        if error.errno == errno.ENOTEMPTY:  # NFS keeps an open file under a new name
            raise OSError(error.errno, "a file in it is still open in some process") from None
        raise


def _shortened(parts: list[str]) -> str:
    return "/".join(parts if len(parts) <= 12 else [*parts[:6], "...", *parts[-5:]])
