"""The folders of a job's --output and --error. Where one is missing, Slurm fails the job without a word."""

import os
from collections.abc import Iterator, Sequence

from aicrun import messages, options, trace
from aicrun.errors import UsageError
from aicrun.options import Option


def make(given: Sequence[Option]) -> None:
    for folder in _folders(given):
        with trace.ignoring(OSError):
            if "%" not in folder:
                os.makedirs(folder, exist_ok=True)


def warn_of_missing(given: Sequence[Option]) -> None:
    """It is no refusal, since the node may have a folder that this host lacks."""
    for folder in _folders(given):
        if not os.path.isdir(folder):
            messages.warn(
                f"{folder}, the folder of the job's log, does not exist on {os.uname().nodename}.",
                "Unless the job's node has it or makes it, the job fails before it starts.",
            )


def escaped(path: str, *, numbered: bool, scheduler: str) -> str:
    """As a file name pattern, which ends in the job's id if it is `numbered`."""
    if "\\" not in path or scheduler != "slurm":
        return path.replace("%", "%%") + ("-%j" if numbered else "")
    if numbered:  # a backslash turns every % off
        raise UsageError(f"Slurm cannot give an array's tasks a log each in {path}: the path holds a backslash.")
    return path.replace("\\", "\\\\")


def _folders(given: Sequence[Option]) -> Iterator[str]:
    start = options.last(given, "chdir") or ""
    names = filter(None, (options.last(given, "output"), options.last(given, "error")))
    folders = (os.path.dirname(name) for name in names if "\\" not in name)
    yield from dict.fromkeys(os.path.join(start, folder) for folder in folders if folder)
