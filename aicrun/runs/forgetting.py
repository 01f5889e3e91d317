"""What a record must not keep once its run is over: the users' scripts and command lines, and a webhook's address."""

from typing import Any

from aicrun.records import files
from aicrun.records.record import Record

_FOLDERS = ("scripts", "payloads")


def has_scripts(root: Record) -> bool:
    return bool(files.names(root.path / "scripts"))


def drop_scripts(root: Record) -> None:
    """Only when no job can start any more. One that does all the same finds nothing to run."""
    for folder in (root.path / name for name in _FOLDERS):
        for name in files.names(folder):
            (folder / name).unlink(missing_ok=True)


def drop_notify_command(record: Record) -> None:
    for name in ("context", "plan"):
        stored: dict[str, Any] | None = record.salvage(name, dict[str, Any])
        if stored and stored["settings"].get("notify_command"):
            stored["settings"]["notify_command"] = ""
            record.write(name, stored)
