"""Walking and emptying directory trees of any depth. The standard library's functions recurse, and give up at 1,000."""

import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from aicrun import trace, waiting

_AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class _Level(NamedTuple):
    name: str
    status: os.stat_result
    remaining: list[str]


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
    """Returns the folder to go on in."""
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
    """Only one folder is open at a time, so the way back has to be proven."""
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
