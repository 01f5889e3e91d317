"""Directories that aicrun makes and may later delete. A marker inside is the proof that it made them."""

import os
import shutil
import stat
from pathlib import Path

from aicrun import mounts, trace
from aicrun.errors import Refusal
from aicrun.records import fresh

MARKER = ".aicrun"


def make(path: Path, owner: str) -> None:
    """Idempotent, also among concurrent callers: the marker is in place before the name is."""
    if not fresh.exists(path):
        draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
        draft.mkdir(parents=True)
        (draft / MARKER).write_text(owner)
        try:
            draft.rename(path)
        except OSError:
            (draft / MARKER).unlink()
            draft.rmdir()
    if not is_marked(path, owner):
        raise Refusal(f"{path} exists, and aicrun did not make it.")


def is_marked(path: Path, owner: str) -> bool:
    with trace.ignoring(OSError, ValueError):
        marker = path / MARKER
        return fresh.exists(marker) and not (path.is_symlink() or marker.is_symlink()) and fresh.text(marker) == owner
    return False


def remove(path: Path, owner: str) -> str | None:
    """Returns the trouble, if any. The marker goes last, so that another try can prove ownership again."""
    if not fresh.exists(path):
        return None
    if not is_marked(path, owner) or path.lstat().st_uid != os.getuid():
        with trace.ignoring(OSError):
            path.rmdir()  # the very last step of an earlier try
            return None
        raise Refusal(f"will not remove {path}: it lacks the mark that aicrun gave it.")
    return empty_and_remove(path, last=MARKER)


def empty_and_remove(path: Path, *, last: str) -> str | None:
    """For a directory whose ownership the caller has proven by the file `last`."""
    if points := mounts.under(path):
        return f"{points[0]} is a mount point"
    trouble: list[OSError] = []
    for name in set(os.listdir(path)) - {last}:
        try:
            _remove_entry(path / name)
        except FileNotFoundError:
            continue
        except OSError as error:
            trouble.append(error)
    if trouble:
        return f"{trouble[0].filename}: {trouble[0].strerror}"
    try:
        (path / last).unlink(missing_ok=True)
        path.rmdir()
    except FileNotFoundError:
        pass
    except OSError as error:
        return f"{error.filename}: {error.strerror}"
    return None


def _remove_entry(path: Path) -> None:
    """rmtree works by descriptor and never follows a link."""
    if not stat.S_ISDIR(path.lstat().st_mode):
        path.unlink()
        return
    shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        _open_up(path)
        shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        survivor = next((Path(top, names[0]) for top, _, names in os.walk(path) if names), None)
        if survivor:
            survivor.unlink()  # for the error; NFS instead keeps an open file under a new name
            raise OSError(0, "still open in some process", str(survivor))
        shutil.rmtree(path)


def _open_up(path: Path) -> None:
    """Build tools leave read-only directories."""
    _allow_owner(path)
    for top, folders, _ in os.walk(path):
        for name in folders:
            _allow_owner(Path(top, name))


def _allow_owner(folder: Path) -> None:
    """Others keep their rights: a squashed root may yet have to get through."""
    with trace.ignoring(OSError):
        if stat.S_ISDIR(mode := folder.lstat().st_mode):
            folder.chmod(mode | stat.S_IRWXU)
