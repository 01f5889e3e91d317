"""What a record must not keep once its run is over: users' scripts, command lines and secrets."""

from typing import Any

from aicrun import trace
from aicrun.records import files, fresh, heartbeat
from aicrun.records.record import SCRATCH, SECRETS, STEPS, Record

_FOLDERS = ("scripts", "payloads", "sent")


def has_scripts(root: Record) -> bool:
    return bool(files.names(root.path / "scripts"))


def drop_scripts(root: Record) -> None:
    """Only when no job can start any more. One that does all the same finds nothing to run."""
    for folder in (root.path / name for name in _FOLDERS):
        for name in files.names(folder):
            (folder / name).unlink(missing_ok=True)


def has_unwanted_secrets(root: Record) -> bool:
    """Return whether a run that is over has secrets on file for which no client will come."""
    return bool(_secrets(root)) and not _is_awaited(root)


def drop_secrets(root: Record) -> None:
    for name in _secrets(root):
        (root.path / SECRETS / name).unlink(missing_ok=True)


def _secrets(root: Record) -> list[str]:
    """Return the names of their files, with the drafts of writers that were killed."""
    with trace.ignoring(FileNotFoundError):
        return fresh.names(root.path / SECRETS)
    return []


def _is_awaited(root: Record) -> bool:
    """Return whether the client of a `submit` may still come for the CI step's files, as it does after the teardown."""
    from aicrun.runs.plan import Plan

    plan = root.salvage("plan", Plan)
    if plan is None or plan.kind != "submit" or plan.detach:
        return False
    if plan.client and (lives := plan.client.alive()) is not None:
        return lives
    if plan.lease:
        return root.pulse_age() < plan.lease
    return not heartbeat.has_stopped(root.path / "closed.json", plan.settings.reconnect_timeout)


def drop_what_steps_left(root: Record) -> None:
    """Remove unread secrets, the traffic of steps whose client was lost, and temporary files outside a worktree."""
    if has_unwanted_secrets(root):
        drop_secrets(root)
    if tokens := files.names(root.path / STEPS):
        from aicrun.runs.steps.folder import StepFolder

        for token in tokens:
            StepFolder(root, token).drop_traffic()
    if fresh.exists(scratch := root.path / SCRATCH):
        from aicrun.worktrees import trees

        trees.empty(scratch, sparing="")  # what stays goes with the record


def drop_notify_command(record: Record) -> None:
    for name in ("context", "plan"):
        stored: dict[str, Any] | None = record.salvage(name, dict[str, Any])
        if stored and stored["settings"].get("notify_command"):
            stored["settings"]["notify_command"] = ""
            record.write(name, stored)
