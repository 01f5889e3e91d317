"""--collect: finding the files, putting them aside in the record before the worktree goes, and writing copies."""

import errno
import functools
import glob
import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from aicrun import messages, trace, waiting
from aicrun.errors import AicrunError, Refusal, UsageError, describe
from aicrun.records import files, nfs
from aicrun.records.record import Record
from aicrun.worktrees import credentials, folders

FOLDER = "collected"
DEFAULT_TARGET = "aicrun-results"
_CHUNK = 1 << 20
_LONGEST_TROUBLE = 300


class File(NamedTuple):
    """A file that is collected."""

    name: str  # relative to the working directory
    mode: int
    size: int


class Found(NamedTuple):
    """The files that were found in a folder."""

    folder: Path
    files: list[File]
    troubles: list[str]  # why other files that were asked for cannot be had


class Copy:
    """A file that is being written. It gets its name only once it is whole, since half of it would pass for all."""

    def __init__(self, target: Path, file: File) -> None:
        """Open a draft. The name comes from another machine, so neither it nor a link here may lead out of `target`."""
        self.path = target / file.name
        if not _stays_inside(file.name) or not _is_within(self.path.parent, target):
            raise Refusal(f"{file.name!r} would lead out of {target}.")
        missing = itertools.takewhile(lambda folder: not folder.is_dir(), self.path.parents)
        for folder in reversed(list(missing)):  # mkdir's own way recurses, and fails on a deep tree
            folder.mkdir(exist_ok=True)
        self._draft = self.path.with_name(f".{files.new_token()}")
        descriptor = os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, file.mode & 0o777)
        self._stream = open(descriptor, "wb")  # noqa: SIM115

    def write(self, data: bytes) -> None:
        self._stream.write(data)

    def finish(self) -> None:
        self._stream.close()  # a file server may report a full disk only now
        self._draft.replace(self.path)

    def discard(self) -> None:
        """Remove the draft after a failure. Further errors would only hide that one."""
        with trace.ignoring(OSError):
            self._stream.close()
        with trace.ignoring(OSError):
            self._draft.unlink()


def validate(patterns: Sequence[str]) -> None:
    """Refuse patterns that could lead out of the working directory."""
    for pattern in patterns:
        if not _stays_inside(pattern):
            raise UsageError(
                f"--collect {pattern}: the pattern must be relative to the working directory, without `..`."
            )


def find(record: Record, source: Path, patterns: Sequence[str]) -> Found:
    """Return the files that match, smallest first, so that one huge file does not cost the reports."""
    paths: list[Path] = []
    troubles: list[str] = []
    unreadable: list[OSError] = []
    for pattern in patterns:
        matches = [path for path in _matching(source, pattern, unreadable) if not path.is_relative_to(record.path)]
        if not matches:
            messages.warn(f"--collect {pattern} matched nothing in {source}.")
        walked: set[Path] = set()
        for path in matches:
            waiting.note_progress()
            if not _is_within(path, source):
                troubles.append(f"{path} is behind a link that leads out of {source}")
            elif not os.path.isdir(path):
                paths.append(path)
            elif walked.isdisjoint(path.parents) or os.path.islink(path):
                walked.add(path)
                paths += _files_in(path, source, unreadable)
    found = _described(source, [path for path in paths if not path.is_relative_to(record.path)], unreadable)
    return found._replace(troubles=troubles + found.troubles)


def held(record: Record) -> Found:
    """Return the files that were put aside."""
    nfs.refresh(record.path)
    folder = record.path / FOLDER
    unreadable: list[OSError] = []
    return _described(folder, list(_files_in(folder, folder, unreadable)), unreadable)


def put_aside(record: Record, found: Found) -> list[str]:
    """Copy the files into the record, and return the troubles."""
    troubles, wait = list(found.troubles), waiting.Wait("the results to be copied")
    for file in found.files:
        try:
            _copy(found.folder, file, record.path / FOLDER, wait)
        except (AicrunError, OSError) as error:
            if isinstance(error, OSError) and files.is_disk_full(error):
                return [_make_room(record, file, error), *troubles]
            troubles.append(trouble_with(file, error))
    return troubles


def read(folder: Path, file: File) -> Iterator[bytes]:
    """Yield the file as far as it reaches now, since a process may still be adding to it."""
    path = folder / file.name
    with nfs.attempt(path, lambda: open(path, "rb")) as stream:
        rest = os.fstat(stream.fileno()).st_size
        while chunk := stream.read(min(rest, _CHUNK)):
            rest -= len(chunk)
            waiting.note_progress()
            yield chunk


def trouble_with(file: File, error: Exception) -> str:
    return f"{file.name}: {error.strerror if isinstance(error, OSError) else error}"


def _described(folder: Path, paths: list[Path], unreadable: list[OSError]) -> Found:
    """Return the regular files among these paths, smallest first. The run's token for git is never one."""
    found = []
    for path in dict.fromkeys(paths):
        waiting.note_progress()
        try:
            status = path.stat()
            if stat.S_ISREG(status.st_mode) and path.name != credentials.FILE:
                name = path.relative_to(folder)
                is_open = all(_is_open(folder / above) for above in name.parents)
                found.append(File(str(name), status.st_mode & (0o777 if is_open else 0o700) | 0o600, status.st_size))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP):  # else it is a link to nothing, or has been removed
                unreadable.append(error)
    return Found(folder, sorted(found, key=lambda file: file.size), list(map(describe, unreadable)))


@functools.lru_cache(maxsize=4096)
def _is_open(folder: Path) -> bool:
    """Return whether others may enter it. If not, a copy of a file in it is closed to them too."""
    return bool(folder.stat().st_mode & stat.S_IXOTH)


def _copy(folder: Path, file: File, target: Path, wait: waiting.Wait) -> None:
    copy = Copy(target, file)
    try:
        for chunk in read(folder, file):
            copy.write(chunk)
            wait.tick()
        copy.finish()
    except OSError:
        copy.discard()
        raise


def _make_room(record: Record, file: File, error: OSError) -> str:
    """Return the trouble of a full disk.

    If even a small file does not fit, what was collected has filled the disk for everybody, and is removed.
    """
    lost = f"{file.name} or any larger file"
    if file.size < _CHUNK:
        lost = "them"
        with trace.ignoring(OSError):  # the loss is reported either way
            folders.empty(record.path / FOLDER, sparing="")
    return f"the state directory has no room for {lost} ({error.strerror})"


def _matching(source: Path, pattern: str, unreadable: list[OSError]) -> list[Path]:
    """Return the paths that match.

    glob itself follows links round any loop, and passes over a closed folder in silence.
    """
    paths = [source]
    for part in PurePosixPath(pattern).parts:
        parents = [path for path in paths if os.path.isdir(path)]
        if part == "**":
            paths = list(_folders_from(parents, source))
            continue
        paths = []
        for folder in parents:
            nfs.refresh(folder)  # for a plain name, glob trusts what this host remembers
            if not os.access(folder, os.R_OK | os.X_OK):
                unreadable.append(OSError(errno.EACCES, os.strerror(errno.EACCES), str(folder)))
            paths += (folder / name for name in sorted(glob.glob(part, root_dir=folder)))
            waiting.note_progress()
    return paths


def _folders_from(starts: list[Path], source: Path) -> Iterator[Path]:
    """Yield these folders and all below them, each once.

    Links come last, so that each goes by its own name if it can.
    """
    plain = list(reversed(starts))
    links: list[Path] = []
    seen: set[tuple[int, int]] = set()
    while plain or links:
        folder = plain.pop() if plain else links.pop()
        try:
            status = folder.stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            with os.scandir(folder) as entries:
                below = [entry for entry in entries if entry.is_dir() and _is_searched(entry.name)]
        except OSError as error:  # such as the data of a database that runs in a container
            messages.warn(f"--collect could not search {describe(error)[-_LONGEST_TROUBLE:]}.")
            continue
        plain += [Path(entry.path) for entry in below if not entry.is_symlink()]
        links += [Path(e.path) for e in below if e.is_symlink() and _is_within(Path(e.path), source)]
        waiting.note_progress()
        yield folder


def _is_searched(name: str) -> bool:
    """Return whether `**` enters a folder. Under --sync, an earlier step's results are in the worktree too."""
    return not name.startswith(".") and name != DEFAULT_TARGET


@functools.lru_cache(maxsize=1024)
def _is_within(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))  # resolve() raises on a loop


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(name) and "\0" not in name and not path.is_absolute() and ".." not in path.parts


def _files_in(folder: Path, source: Path, unreadable: list[OSError]) -> Iterator[Path]:
    """Yield the folder's own files. What a link out of `source` leads to is not among them, and outlasts the run."""
    for entry in folders.walk(folder, unreadable):
        if entry.is_symlink() and not _is_within(Path(entry.path), source):
            messages.warn(f"--collect passes over {entry.path}, a link that leads out of {source}.")
        elif not entry.is_dir(follow_symlinks=False):
            yield Path(entry.path)
