"""What outlasts a run, and for how long.

Runs remove old images, caches and artifacts in passing, so that no site needs a cron job. None of that trouble is the
run's. And once a run is over, its record must not hold users' scripts, command lines or secrets.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aicrun import messages, trace, waiting
from aicrun.errors import AicrunError
from aicrun.records import files, nfs
from aicrun.records.record import LOGINS, SCRATCH, SECRETS, STEPS, Record
from aicrun.records.store import Store
from aicrun.runs import caches, node_disk
from aicrun.runs.environment import ARTIFACTS
from aicrun.settings import Settings

_ENGINE_TIMEOUT = 10
_SCRIPT_FOLDERS = ("scripts", "payloads", "sent")


def after_command(record: Record, settings: Settings) -> None:
    """Remove this node's unused images and caches, as only a run here can. A bare exec in CI also ages artifacts."""
    store = Store.of(record)
    with trace.ignoring(AicrunError, OSError), waiting.Deadline(each=_ENGINE_TIMEOUT):
        if settings.keep_images and files.names(store.path / "images"):
            from aicrun.containers.images.cache import ImageCache

            for what, remove in ImageCache(store.path).unused(settings.keep_images, any_host=False):
                if not remove():
                    messages.note(f"removed {what}, unused for longer than the setting keep_images")
    with trace.ignoring(AicrunError, OSError), waiting.Deadline(each=_ENGINE_TIMEOUT):
        for cache in caches.unused(settings, settings.keep_caches) if settings.keep_caches else ():
            if not caches.remove(cache, settings.keep_caches):
                messages.note(f"removed the cache {cache.name}, unused for longer than the setting keep_caches")
        for folder in filter(Path.exists, (base / "kept" for base in node_disk.bases(settings))):
            from aicrun.worktrees import kept

            for tree in kept.expired_in(folder):
                kept.remove(tree)
    if record.header.artifacts and not record.nested:
        age_artifacts(store, settings)


def age_artifacts(store: Store, settings: Settings) -> None:
    """Remove the artifacts that have been unused for longer than the setting keep_artifacts."""
    with trace.ignoring(AicrunError, OSError):
        if settings.keep_artifacts:
            for path in unused_artifacts(store, nfs.server_time(store.runs) - settings.keep_artifacts):
                remove_artifacts(path)


def unused_artifacts(store: Store, cutoff: float) -> Iterator[Path]:
    """Return the user's folders of artifacts that no run has used since `cutoff`. Each touches its own as it starts."""
    from aicrun.worktrees import folders

    paths = (store.path / ARTIFACTS / name for name in files.names(store.path / ARTIFACTS))
    old = [path for path in paths if path.lstat().st_mtime < cutoff and path.lstat().st_uid == os.getuid()]
    live = {record.root.header.artifacts or record.key for record in store.unfinished(quiet=True)} if old else set()
    return (path for path in old if path.name not in live and folders.is_marked(path, ARTIFACTS))


def drop_artifacts(store: Store, root: Record) -> str | None:
    """Remove the artifacts of this run's CI run, unless another stage is still going. Return why they stay, if so."""
    name = os.path.basename(root.header.artifacts)
    if not name:
        return None
    for other in store.unfinished(quiet=True):
        if other.key != root.key and other.root.header.artifacts == name:
            return f"run {other.key} may still need them"
    return remove_artifacts(store.path / ARTIFACTS / name)


def remove_artifacts(path: Path) -> str | None:
    """Remove a folder of artifacts, with what containers have written there as root. Return the trouble, if any."""
    from aicrun.worktrees import reclaiming

    return reclaiming.remove(path, ARTIFACTS)


def has_scripts(root: Record) -> bool:
    return bool(files.names(root.path / "scripts"))


def drop_scripts(root: Record) -> None:
    """Remove a run's scripts, once no job can start any more. One that does all the same finds nothing to run."""
    for folder in (root.path / name for name in _SCRIPT_FOLDERS):
        for name in files.names(folder):
            (folder / name).unlink(missing_ok=True)


def has_unwanted_secrets(root: Record) -> bool:
    """Return whether a run that is over has secrets on file for which no client will come."""
    return bool(_secrets(root)) and not _is_awaited(root)


def drop_secrets(root: Record) -> None:
    for name in _secrets(root):
        (root.path / SECRETS / name).unlink(missing_ok=True)


def _secrets(root: Record) -> list[str]:
    """Return the names of the run's files of secrets, with the drafts of writers that were killed."""
    with trace.ignoring(FileNotFoundError):
        return nfs.names(root.path / SECRETS)
    return []


def _is_awaited(root: Record) -> bool:
    """Return whether the client of a `submit` may still come for the CI step's files, as it does after the teardown."""
    from aicrun.runs.plan import Plan

    plan = root.try_read("plan", Plan)
    if plan is None or plan.kind != "submit" or plan.detach:
        return False
    if plan.client and (lives := plan.client.alive()) is not None:
        return lives
    if plan.lease:
        return root.heartbeat.age() < plan.lease
    return not nfs.is_older(root.path / "closed.json", plan.settings.reconnect_timeout)


def drop_what_steps_left(root: Record) -> None:
    """Remove unread secrets, the traffic of steps whose client was lost, and temporary files outside a worktree."""
    if has_unwanted_secrets(root):
        drop_secrets(root)
    elif root.header.kind == "submit":  # Its client may still come for the others.
        root.remove_secret(LOGINS)
    if tokens := files.names(root.path / STEPS):
        from aicrun.runs.steps import StepFolder

        for token in tokens:
            StepFolder(root, token).drop_traffic()
    if nfs.exists(scratch := root.path / SCRATCH):
        from aicrun.worktrees import folders

        folders.empty(scratch, sparing="")  # what stays goes with the record


def drop_notify_command(record: Record) -> None:
    """Blank the setting notify_command in a record, since it may hold a webhook's secret."""
    for name in ("context", "plan"):
        stored: dict[str, Any] | None = record.try_read(name, dict[str, Any])
        if stored and stored["settings"].get("notify_command"):
            stored["settings"]["notify_command"] = ""
            record.write(name, stored)
