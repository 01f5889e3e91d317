"""The log of a job that has failed: its last lines, and a place for it that outlasts the worktree."""

import functools
import os
from pathlib import Path

from aicrun import messages, secrets, trace, waiting
from aicrun.health import diagnosis
from aicrun.records import nfs
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.worktrees import worktree

LAST_LINES = 20
KEPT_BYTES = 16 << 20
_LINE_CHARACTERS = 500


def settle(record: Record, verdict: Verdict, *, is_streamed: bool) -> Verdict:
    """The verdict with a log that stays, or with none. One that nobody has seen is shown in part."""
    whole = record.path / "log"
    if is_streamed or not verdict.log:
        is_lasting = verdict.log and nfs.exists(Path(verdict.log)) and not _is_in_worktree(record, verdict.log)
        return verdict if is_lasting else verdict._replace(log=str(whole) if nfs.exists(whole) else "")
    scripts = [script for script in record.scripts() if script.header.job == verdict.job]
    for script in scripts[:1]:
        secrets.learn_from(nfs.text(record.path / "scripts" / f"{script.header.parent}.original"))
    paths = [verdict.log, *filter(None, (script.progress().errors for script in scripts[:1]))]
    for path in paths:
        with trace.ignoring(OSError):
            nfs.attempt(Path(path), functools.partial(diagnosis.learn_masks, path))
    kept = [_show_and_keep(record, verdict.job, path) for path in paths]
    return verdict._replace(log=kept[0])


def _show_and_keep(record: Record, job_id: str, path: str) -> str:
    try:
        end = _end_of(path)
    except OSError:
        return ""
    with waiting.idle():  # a long log takes seconds, and that is no hang
        end = secrets.masked(end)
    if _is_in_worktree(record, path):
        copy, path = record.path / "logs" / f"{job_id}-{os.path.basename(path)}", ""
        with trace.ignoring(OSError):
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(os.fsencode(end))
            path = str(copy)
    if lines := [line[-_LINE_CHARACTERS:] for line in end[-100_000:].splitlines()[-LAST_LINES:]]:
        messages.note(
            f"the last lines of job {job_id}{f' ({path})' if path else ''}:", *(f"| {line}" for line in lines)
        )
    return path


def _end_of(path: str) -> str:
    with nfs.attempt(Path(path), lambda: open(path, "rb")) as file:
        file.seek(max(file.seek(0, 2) - KEPT_BYTES, 0))
        return os.fsdecode(file.read(KEPT_BYTES))


def _is_in_worktree(record: Record, path: str) -> bool:
    """By its name, since the node may reach it through other links."""
    tree = record.try_read("worktree", worktree.Worktree)
    return bool(tree and {os.path.basename(folder) for folder in tree.paths} & set(Path(path).parts))
