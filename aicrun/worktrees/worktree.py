"""A run's private worktree: where it is, making it, and removing it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from aicrun.containers.engine import Engine
from aicrun.records import fresh
from aicrun.records.identity import this_host
from aicrun.records.record import Record
from aicrun.schedulers.base import Pause
from aicrun.settings import Settings
from aicrun.worktrees import marked_folders, reclaiming


class Worktree(NamedTuple):
    path: str  # the marked directory; the checkout is inside
    commit: str = ""
    earlier: tuple[str, ...] = ()  # of attempts before a retry, if they could not be removed then

    @property
    def checkout(self) -> Path:
        return Path(self.path, "src")


def of(record: Record) -> Worktree | None:
    return record.read("worktree", Worktree)


def make(record: Record, repo: str, ref: str, settings: Settings, pause: Pause) -> Worktree:
    from aicrun.worktrees import git

    tree = Worktree(str(settings.path("worktree_dir", "worktrees") / f"{record.key[:200]}-{record.header.token}"))
    if earlier := of(record):  # of an attempt that did not get far, or is being retried
        ref = earlier.commit or ref
        if remove(record, ()):
            tree = Worktree(f"{tree.path}-{os.urandom(2).hex()}", earlier=(*earlier.earlier, earlier.path))
    record.write("worktree", tree)
    marked_folders.make(Path(tree.path), _owner(record))
    commit = git.Git(settings.path("state_dir") / "mirrors", repo, record.header.token, pause).check_out(
        ref, tree.checkout
    )
    record.write("worktree", tree := tree._replace(commit=commit))
    return tree


def remove(record: Record, engines: Iterable[Engine]) -> list[str]:
    """Returns what is left."""
    tree = of(record)
    if tree is None:
        return []
    host, left = record.header.creator.host, []
    if host != this_host() and not fresh.exists(Path(tree.path).parent):
        return [f"the worktree {tree.path} is on {host}"]
    for path in map(Path, (*tree.earlier, tree.path)):
        trouble = marked_folders.remove(path, _owner(record))
        if trouble and reclaim(record, engines):
            trouble = marked_folders.remove(path, _owner(record))
        left += [f"the worktree {path} could not be removed ({trouble})"] if trouble else []
    return left


def reclaim(record: Record, engines: Iterable[Engine]) -> bool:
    """Have the engines hand back what their containers wrote as root. Returns whether there was any."""
    tree, engines = of(record), list(engines)
    if not engines or tree is None or not marked_folders.is_marked(path := Path(tree.path), _owner(record)):
        return False
    return reclaiming.reclaim(path, engines)


def _owner(record: Record) -> str:
    return f"worktree of {record.key} {record.header.token}"
