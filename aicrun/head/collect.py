"""--collect: results are put aside in the record before the worktree goes, and handed out from there."""

import functools
import glob
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from aicrun import messages, trace, waiting
from aicrun.errors import AicrunError, Refusal, UsageError, describe
from aicrun.records import fresh, space
from aicrun.records.record import Record
from aicrun.waiting import Wait
from aicrun.worktrees import trees

FOLDER = "collected"
_CHUNK = 1 << 20


def validate(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if not _stays_inside(pattern):
            raise UsageError(
                f"--collect {pattern}: the pattern must be relative to the working directory, without `..`."
            )


def put_aside(record: Record, source: Path, patterns: Sequence[str]) -> None:
    """The smallest go first, so that one huge file does not cost the reports."""
    sizes: dict[Path, int] = {}
    for pattern in patterns:
        found = [file for file in _matching(source, pattern) if not file.is_relative_to(record.path)]
        if not found:
            messages.warn(f"--collect {pattern} matched nothing in {source}.")
        for file in found:
            waiting.step()
            if not _is_within(file if os.path.islink(file) else file.parent, source):
                messages.warn(f"not collected: {file} is a link that leads out of {source}.")
            elif not os.path.lexists(file):
                messages.warn(f"not collected: {str(file)[:200]}, which has gone or has too long a name.")
            elif os.path.isfile(file):
                sizes[file] = file.stat().st_size
    wait = Wait("the results to be copied")
    for file in sorted(sizes, key=sizes.__getitem__):
        try:
            wait.tick()
            _copy(file, record.path / FOLDER, str(file.relative_to(source)), wait)
        except (AicrunError, OSError) as error:
            if isinstance(error, OSError) and space.is_lacking(error):
                _make_room(record, file, sizes[file], error)
                return
            messages.warn(f"not collected: {describe(error)}")


def held(record: Record) -> Iterator[tuple[str, Path]]:
    fresh.refresh(record.path)
    for file in _files_in(record.path / FOLDER):
        yield str(file.relative_to(record.path / FOLDER)), file


def create(target: Path, name: str, *, executable: bool) -> BinaryIO:
    """The name comes from another machine: neither it nor a link that is already here may lead out of `target`."""
    path = target / name
    if not _stays_inside(name) or not _is_within(path.parent, target):
        raise Refusal(f"{name!r} would lead out of {target}.")
    missing = itertools.takewhile(lambda folder: not folder.is_dir(), path.parents)
    for folder in reversed(list(missing)):  # mkdir's own way recurses, and fails on a deep tree
        folder.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    return open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666), "wb")


def _copy(file: Path, target: Path, name: str, wait: Wait) -> None:
    with open(file, "rb") as original:
        copy = create(target, name, executable=os.access(file, os.X_OK))
        try:
            with copy:
                while chunk := original.read(_CHUNK):
                    copy.write(chunk)
                    wait.tick()
        except OSError:
            (target / name).unlink(missing_ok=True)
            raise


def _make_room(record: Record, file: Path, size: int, error: OSError) -> None:
    """If even a small file does not fit, what is collected so far has filled the disk for everybody."""
    lost = f"{file} and any larger file"
    if size < _CHUNK:
        lost = "any file"
        with trace.ignoring(OSError):
            trees.empty(record.path / FOLDER, sparing="")
    messages.warn(f"not collected: {lost}, since the state directory has no room ({error.strerror}).")


def _matching(source: Path, pattern: str) -> Iterator[Path]:
    """As glob, whose `**` follows links round any loop."""
    paths = [source]
    for part in PurePosixPath(pattern).parts:
        folders = [path for path in paths if os.path.isdir(path)]
        if part == "**":
            paths = list(_folders_from(folders, source))
            continue
        paths = []
        for folder in folders:
            fresh.refresh(folder)  # for a plain name, glob trusts what this host remembers
            paths += (folder / name for name in sorted(glob.glob(part, root_dir=folder)))
            waiting.step()
    walked: set[Path] = set()
    for path in paths:
        waiting.step()
        if not os.path.isdir(path):
            yield path
        elif walked.isdisjoint(path.parents) or os.path.islink(path):
            walked.add(path)
            yield from _files_in(path) if _is_within(path, source) else [path]


def _folders_from(starts: list[Path], source: Path) -> Iterator[Path]:
    """These and all below them, each once. Links come last, so that a folder goes by its own name if it can."""
    plain = list(reversed(starts))
    links: list[Path] = []
    seen: set[tuple[int, int]] = set()
    while plain or links:
        folder = plain.pop() if plain else links.pop()
        with trace.ignoring(OSError):
            status = folder.stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            with os.scandir(folder) as entries:
                below = [entry for entry in entries if entry.name[0] != "." and entry.is_dir()]
            plain += [Path(entry.path) for entry in below if not entry.is_symlink()]
            links += [Path(e.path) for e in below if e.is_symlink() and _is_within(Path(e.path), source)]
            waiting.step()
            yield folder


@functools.lru_cache(maxsize=1024)
def _is_within(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))  # resolve() raises on a loop


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(name) and "\0" not in name and not path.is_absolute() and ".." not in path.parts


def _files_in(folder: Path) -> Iterator[Path]:
    return (Path(entry.path) for entry in trees.walk(folder) if not os.path.isdir(entry.path))
