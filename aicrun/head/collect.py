"""--collect: results are put aside in the record before the worktree goes, and handed out from there."""

import glob
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from aicrun import messages
from aicrun.errors import Refusal, UsageError, describe
from aicrun.records import fresh
from aicrun.records.record import Record

FOLDER = "collected"


def validate(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if not _stays_inside(pattern):
            raise UsageError(
                f"--collect {pattern}: the pattern must be relative to the working directory, without `..`."
            )


def put_aside(record: Record, source: Path, patterns: Sequence[str]) -> None:
    for pattern in patterns:
        _refresh_along(source, PurePosixPath(pattern).parts)
        matches = [source / name for name in glob.glob(pattern, root_dir=source, recursive=True)]
        found: list[Path] = []
        for match in matches:
            found += _files_in(match) if match.is_dir() else [match]
        if not found:
            messages.warn(f"--collect {pattern} matched nothing in {source}.")
        for file in dict.fromkeys(found):
            try:
                if not _is_within(file, source):
                    messages.warn(f"not collected: {file} is a link that leads out of {source}.")
                elif file.is_file() and not file.is_relative_to(record.path):
                    target = record.path / FOLDER / file.relative_to(source)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.unlink(missing_ok=True)
                    shutil.copy(file, target)
            except OSError as error:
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
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666), "wb")


def _refresh_along(folder: Path, parts: Sequence[str]) -> None:
    """glob lists a folder only for a wildcard. For a plain name it trusts what this host remembers."""
    for part in parts:
        fresh.refresh(folder)
        folder = folder / part


def _is_within(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))  # resolve() raises on a loop


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(name) and "\0" not in name and not path.is_absolute() and ".." not in path.parts


def _files_in(folder: Path) -> Iterator[Path]:
    for top, _, names in os.walk(folder):
        yield from (Path(top, name) for name in sorted(names))
