"""What a record must not keep once its run is over: the users' scripts and command lines, and a webhook's address."""

from typing import Any

from aicrun.records import files, fresh
from aicrun.records.record import SCRATCH, STEPS, Record

_FOLDERS = ("scripts", "payloads", "sent")


def has_scripts(root: Record) -> bool:
    return bool(files.names(root.path / "scripts"))


def drop_scripts(root: Record) -> None:
    """Only when no job can start any more. One that does all the same finds nothing to run."""
    for folder in (root.path / name for name in _FOLDERS):
        for name in files.names(folder):
            (folder / name).unlink(missing_ok=True)


def drop_what_steps_left(root: Record) -> None:
    """The temporary files of a run that has no worktree, and the traffic of steps whose client was lost."""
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
