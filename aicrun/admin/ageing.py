"""What has been kept long enough: records with their logs, artifacts, mirrors, and node history."""

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from aicrun import messages, text, trace
from aicrun.containers.engine import Engine
from aicrun.errors import AicrunError, describe
from aicrun.health.history import History
from aicrun.records import files, fresh
from aicrun.records.record import Closing, Record
from aicrun.records.store import Store
from aicrun.runs import environment
from aicrun.schedulers import detect
from aicrun.settings import Settings
from aicrun.worktrees import git, marked_folders, reclaiming

Remover = Callable[[], str | None]  # returns the trouble, if any


def expired(store: Store, settings: Settings, seconds: float) -> Iterator[tuple[str, Remover]]:
    if not store.runs.is_dir():
        return
    cutoff = fresh.server_time(store.runs) - seconds
    live = list(store.unfinished(quiet=True))
    for changed, record in store.newest_first():
        try:
            if changed < cutoff and _is_over(record, settings):
                yield f"the record and log of {record.key}", functools.partial(_remove_record, store, record)
        except (AicrunError, OSError) as error:
            messages.warn(f"skipped: {describe(error)}")
    in_use = {record.root.header.artifacts for record in live}
    for kind, mark in ((environment.ARTIFACTS, environment.ARTIFACTS), ("mirrors", git.MIRROR)):
        for path in (store.path / kind / name for name in files.names(store.path / kind)):
            busy = path.name in in_use or (kind == "mirrors" and any(record.closing() is None for record in live))
            status = path.lstat()
            spent = status.st_mtime < cutoff or (kind == "mirrors" and git.is_fragmented(path))
            if spent and not busy and status.st_uid == os.getuid() and marked_folders.is_marked(path, mark):
                yield (
                    f"{kind}/{path.name}",
                    functools.partial(_insist, path, functools.partial(marked_folders.remove, path, mark)),
                )
    if old := list(History(settings).older_than(cutoff)):
        yield f"{text.count(len(old), 'outcome')} of node history", functools.partial(_unlink, old)


def _is_over(record: Record, settings: Settings) -> bool:
    if record.header.uid != os.getuid() or record.closing() != Closing():
        return False
    left_to_run = [s.job for s in record.submissions() if record.header.kind == "exec" and not s.rejected]
    return all(detect.of_job(job, settings).ended(job) for job in left_to_run)


def _remove_record(store: Store, record: Record) -> str | None:
    for job in (s.job for s in record.submissions() if s.job.scheduler == "local" and text.is_number(s.job.id)):
        folder = store.path / "local" / job.id
        with trace.ignoring(OSError):
            _unlink([folder / name for name in ("job.json", "exit", "cancelled", "beat")])
            folder.rmdir()
    return _insist(record.path, functools.partial(marked_folders.empty_and_remove, record.path, last="run.json"))


def _insist(path: Path, remove: Remover) -> str | None:
    """Containers write artifacts as root."""
    if (trouble := remove()) and reclaiming.reclaim(path, Engine.installed()):
        return remove()
    return trouble


def _unlink(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
