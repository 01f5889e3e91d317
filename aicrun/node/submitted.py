"""The jobs that exec's command has submitted, once that command has ended."""

import os
import time
from collections.abc import Collection

from aicrun import messages, programs
from aicrun.containers import shims
from aicrun.probe import Probe
from aicrun.records.identity import Process
from aicrun.records.record import Record
from aicrun.runs import processes
from aicrun.schedulers.base import Pause

_SHIM_START = 0.3  # a shell may have forked for an `srun &` and not yet become the shim, which hides it


def await_submitters(record: Record, spared: Collection[Process], pause: Pause) -> None:
    """A script may leave an `srun ... &` behind. Its job is part of the work, so it is not cut short."""
    if record.root.header.kind != "run":
        return
    ours, until = processes.members(record, spared), time.monotonic() + _SHIM_START
    seen = set(ours)
    while ours and (time.monotonic() < until or any(_is_unrecorded_shim(process, record) for process in ours)):
        pause(0.05)
        seen |= (ours := processes.members(record, spared))
    waited = [submission for submission in record.root.submissions() if submission.submitter in seen]
    for submission in waited:
        record.root.mark(f"awaited-{submission.job.token}")
    while any(submission.submitter.alive() for submission in waited):
        pause(0.1)


def _is_unrecorded_shim(process: Process, record: Record) -> bool:
    words = Probe().read_or(f"/proc/{process.pid}/cmdline").split("\0")
    is_shim = "_shim" in words or any(programs.SHIM_FOLDER_PREFIX in word for word in words[1:2])
    submits = any(os.path.basename(word) in shims.SCHEDULER_PROGRAMS for word in words[:7])
    return is_shim and submits and all(process != s.submitter for s in record.root.submissions())


def tell_of_jobs_left(record: Record) -> None:
    """After a bare exec's success they are its result, and stay."""
    if jobs := [submission.job.id for submission in record.jobs_on_file() if submission.via == "sbatch"]:
        messages.note(f"left to run: job {', '.join(jobs)}. `aicrun cleanup --run {record.key}` ends that.")
