"""Keep what a command has written to its home in an image, as a worktree's results are kept.

Whatever has a name with a leading dot at the top of the home is a cache or a setting, and goes. The rest is moved to
the kept worktrees, since a user may be unable to reach the node once the job is over.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from aicrun import messages, text, trace, waiting
from aicrun.containers.engine import Engine
from aicrun.errors import AicrunError, describe
from aicrun.records import files, nfs
from aicrun.records.identity import this_host
from aicrun.records.record import Record
from aicrun.settings import Settings
from aicrun.worktrees import folders, kept, reclaiming

ON_NODE = "kept"  # beside the runs' folders, for homes that could not be moved


class _Watched(NamedTuple):
    """The note beside a home. Whoever removes the home after a kill may have other settings."""

    run: str  # its record
    tree: str  # the marked folder to keep it in
    owner: str
    keep_for: float
    mount_points: tuple[str, ...]  # which are there without the command's doing


class _Kept(NamedTuple):
    """The note in a run's record on a home that was kept."""

    path: str
    keep_for: float
    host: str = ""  # if it has stayed on that node's disk


def watch(home: Path, record: Record, settings: Settings, mount_points: Iterable[Path]) -> None:
    """Outside CI, have the home kept if the command writes results to it."""
    if settings.keep_worktrees and not record.root.header.artifacts:
        kept.remove_expired(settings)
        key, token = record.key, files.new_token()
        tree, points = kept.folder(settings) / f"{key[:200]}-{token}", tuple(map(str, mount_points))
        note = _Watched(str(record.root.path), str(tree), f"home of {key} {token}", settings.keep_worktrees, points)
        files.write(home.with_suffix(".json"), note)


def keep_results(home: Path) -> None:
    """Move the results out of a home that is proven to be ours and unused. Raise if they have to stay in it."""
    note = files.read(home.with_suffix(".json"), _Watched)
    if note is None or not _has_results(home, note):
        return
    reclaiming.reclaim(home, Engine.installed())
    for name in os.listdir(home):
        if name.startswith("."):
            with trace.ignoring(OSError):  # Then it is kept too.
                (home / name).rename(home.with_name(f"dropped-{files.new_token()}"))
    tree, host = Path(note.tree), ""
    try:
        _move(home, tree, note)
    except (AicrunError, OSError) as error:
        with trace.ignoring(AicrunError, OSError):  # The partial copy then goes when its time is up.
            folders.remove(tree, note.owner)
        reason = error.args[0][0][2] if isinstance(error, shutil.Error) else describe(error)
        messages.warn(f"the files in the image's home could not be copied to {tree.parent}: {reason}")
        tree, host = home.parent.with_name(ON_NODE) / tree.name, this_host()
        _move(home, tree, note)
    home.with_suffix(".json").unlink()
    with trace.ignoring(OSError):  # The record may be gone.
        Record(Path(note.run)).write(f"homes/{tree.name[-16:]}", _Kept(str(tree / home.name), note.keep_for, host))


def _has_results(home: Path, note: _Watched) -> bool:
    unreadable: list[OSError] = []
    for top in os.scandir(home):
        if not top.name.startswith("."):
            below = folders.walk(Path(top.path), unreadable) if top.is_dir(follow_symlinks=False) else [top]
            if any(not entry.is_dir(follow_symlinks=False) and entry.path not in note.mount_points for entry in below):
                return True
    return bool(unreadable)


def _move(home: Path, tree: Path, note: _Watched) -> None:
    """Move or copy the home into a new kept tree. The home stays whole until that has succeeded."""
    folders.remove(tree, note.owner)  # a copy that a kill has cut short
    folders.make(tree, note.owner)
    kept.keep(tree, tree, note.keep_for)
    try:
        home.rename(tree / home.name)
    except OSError:
        with waiting.idle():  # A large file takes long, and that is no hung file system.
            shutil.copytree(home, tree / home.name, symlinks=True, ignore=_sockets_and_pipes)


def _sockets_and_pipes(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if (path := Path(folder, name)).is_socket() or path.is_fifo()]


def kept_paths(record: Record) -> list[str]:
    """Return where the run's homes are kept, with the node's name for one that has stayed there."""
    return [f"{home.host}:{home.path}".removeprefix(":") for home in _still_kept(record)]


def kept_notes(record: Record) -> list[str]:
    """Return a line for each kept home that tells the user where it is."""
    return [
        f"what the job has written to its home is kept for {text.duration(home.keep_for)} in {home.path}"
        + (f", on {home.host} only" if home.host else "")
        for home in _still_kept(record)
    ]


def _still_kept(record: Record) -> Iterator[_Kept]:
    with trace.ignoring(AicrunError, OSError):  # A damaged note must not hide the rest of a run's story.
        yield from (home for home in record.read_all("homes", _Kept) if home.host or nfs.exists(Path(home.path)))
