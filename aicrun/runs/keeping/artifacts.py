"""The folders that the stages of a CI run share."""

import os
from collections.abc import Iterator
from pathlib import Path

from aicrun.records import files
from aicrun.records.record import Record
from aicrun.records.store import Store
from aicrun.runs.environment import ARTIFACTS
from aicrun.worktrees import marked_folders, reclaiming


def unused_since(store: Store, cutoff: float) -> Iterator[Path]:
    """Each run touches its own as it starts."""
    paths = (store.path / ARTIFACTS / name for name in files.names(store.path / ARTIFACTS))
    old = [path for path in paths if path.lstat().st_mtime < cutoff and path.lstat().st_uid == os.getuid()]
    live = {record.root.header.artifacts or record.key for record in store.unfinished(quiet=True)} if old else set()
    return (path for path in old if path.name not in live and marked_folders.is_marked(path, ARTIFACTS))


def drop(store: Store, root: Record) -> str | None:
    """Those of this run's CI run, unless another of its stages is still going. Returns why they stay."""
    name = os.path.basename(root.header.artifacts)
    if not name:
        return None
    for other in store.unfinished(quiet=True):
        if other.key != root.key and other.root.header.artifacts == name:
            return f"run {other.key} may still need them"
    return remove(store.path / ARTIFACTS / name)


def remove(path: Path) -> str | None:
    """Containers write there as root. Returns the trouble, if any."""
    return reclaiming.remove(path, ARTIFACTS)
