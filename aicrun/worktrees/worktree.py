"""A run's private worktree: where it is, making it, and removing it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from aicrun.containers.engine import Engine
from aicrun.errors import Damaged, UsageError, describe
from aicrun.records import files, fresh
from aicrun.records.identity import this_host
from aicrun.records.record import SCRATCH, Record
from aicrun.schedulers.base import Pause
from aicrun.settings import Settings
from aicrun.worktrees import marked_folders, reclaiming, source
from aicrun.worktrees.source import Source

_SCRATCH = ".tmp"


class Worktree(NamedTuple):
    """worktree.json, which is written before the folder is made."""

    path: str  # the marked directory; the checkout is inside
    commit: str = ""
    earlier: tuple[str, ...] = ()  # of the attempts before
    name: str = "src"  # of the checkout

    @property
    def paths(self) -> tuple[str, ...]:
        return (*self.earlier, self.path)

    @property
    def checkout(self) -> Path:
        return Path(self.path, self.name)


def of(record: Record) -> Worktree | None:
    return record.read("worktree", Worktree)


def make(record: Record, repo: str, ref: str, settings: Settings, pause: Pause) -> Worktree:
    from aicrun.worktrees import git

    earlier = of(record)
    tree, mirrors = _begin(record, source.of_repository(repo), settings), settings.path("state_dir") / "mirrors"
    checking_out = git.Git(mirrors, Path(tree.path), repo, record.header.token, pause)
    tree = tree._replace(commit=checking_out.check_out((earlier and earlier.commit) or ref, tree.checkout))
    record.write("worktree", tree)
    return tree


def make_from_parcel(record: Record, origin: Source, settings: Settings, pause: Pause) -> None:
    from aicrun.worktrees import arrival, parcel

    sent = arrival.await_parcel(record, pause, settings.reconnect_timeout or float("inf"))
    parcel.unpack(sent, _begin(record, origin, settings).checkout, pause)


def make_empty(record: Record, origin: Source, settings: Settings) -> None:
    _begin(record, origin, settings).checkout.mkdir()


def enter(directory: Path) -> None:
    try:
        os.chdir(directory)
    except OSError as error:
        raise UsageError(f"the working directory is not in the job: {describe(error)}.") from None
    os.environ["PWD"] = str(directory)


def _begin(record: Record, origin: Source, settings: Settings) -> Worktree:
    tree = Worktree(str(settings.path("worktree_dir", "worktrees") / f"{record.key[:200]}-{record.header.token}"))
    if earlier := of(record):  # that attempt may still be writing, so its tree is left to the teardown
        tree = Worktree(f"{tree.path}-{len(earlier.paths) + 1}", earlier=earlier.paths)
    tree = tree._replace(name=origin.name)
    record.write("worktree", tree)
    marked_folders.make(Path(tree.path), _owner(record))
    # Under root_squash an engine cannot bind a closed tree. To set worktree_dir is to choose who may get to it.
    if origin.is_closed or (origin.is_shielded and not settings.worktree_dir):
        os.chmod(tree.path, 0o700)
    return tree


def scratch_of(record: Record) -> Path:
    """For a CI job's temporary files. Beside a checkout they are removed as that is, also if root has written them."""
    tree = of(record)
    return Path(tree.path, _SCRATCH) if tree else record.path / SCRATCH


def mend_record(record: Record, settings: Settings) -> None:
    """If worktree.json is damaged, the trees are found again by their markers."""
    try:
        of(record)
    except Damaged:
        home = settings.path("worktree_dir", "worktrees")
        paths = (home / name for name in files.names(home) if record.header.token in name)
        *earlier, last = [str(path) for path in paths if marked_folders.is_marked(path, _owner(record))] or [""]
        record.write("worktree", Worktree(last or str(home / record.header.token), earlier=tuple(earlier)))


def remove(record: Record, engines: Iterable[Engine]) -> list[str]:
    """Returns what is left."""
    tree = of(record)
    if tree is None:
        return []
    host, left = record.header.creator.host, []
    if host != this_host() and not fresh.exists(Path(tree.path).parent):
        return [f"the worktree {tree.path} is on {host}"]
    for path in map(Path, tree.paths):
        trouble = marked_folders.remove(path, _owner(record))
        if trouble and reclaim(record, engines):
            trouble = marked_folders.remove(path, _owner(record))
        if trouble:
            left.append(f"the worktree {path} could not be removed ({trouble})")
    return left


def reclaim(record: Record, engines: Iterable[Engine]) -> bool:
    """Have the engines hand back what their containers wrote as root. Returns whether there was any."""
    tree, engines = of(record), list(engines)
    if not engines or tree is None:
        return False
    ours = [path for path in map(Path, tree.paths) if marked_folders.is_marked(path, _owner(record))]
    reclaimed = [reclaiming.reclaim(path, engines) for path in ours]
    return any(reclaimed)


def _owner(record: Record) -> str:
    return f"worktree of {record.key} {record.header.token}"
