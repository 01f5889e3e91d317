"""The runs that this CI job started, noted on the runner for its post step or job-completed hook."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from aicrun import messages
from aicrun.ci import runner
from aicrun.errors import describe
from aicrun.records import files


class Entry(NamedTuple):
    key: str
    token: str
    settings: dict[str, Any]  # enough to reach the run again


def add(entry: Entry) -> None:
    if runner.on_runner() and (folder := _folder()):
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            files.write(folder / f"{entry.token}.json", entry)
        except OSError as error:
            messages.warn(f"cannot note this run for the post step: {describe(error)}")


def strike(token: str) -> None:
    if folder := _folder():
        (folder / f"{token}.json").unlink(missing_ok=True)


def entries() -> list[Entry]:
    folder = _folder()
    return [entry for name in files.names(folder) if (entry := files.read(folder / name, Entry))] if folder else []


def _folder() -> Path | None:
    scratch = os.environ.get("RUNNER_TEMP")  # private to one job at a time
    return Path(scratch, "aicrun-runs") if scratch else None
