"""The jobs that exec's command has submitted, or was about to, once that command has ended."""

import os
import time
from collections.abc import Collection

from aicrun import messages, programs, text
from aicrun.containers import shims
from aicrun.containers.context import Context
from aicrun.probe import Probe
from aicrun.records.identity import Process, command_line_of
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import processes
from aicrun.schedulers.base import Pause
from aicrun.waiting import Wait

_IN_A_JOB = 1  # there the scheduler itself would have ended them at once
# These start no job. The list only saves time: any other program is waited for.
_PASSIVE = ("sleep", "tail", "cat", "tee", "docker", "podman", "conmon", "catatonit", "ssh-agent", "gpg-agent")


def await_background(record: Record, context: Context, spared: Collection[Process], pause: Pause) -> Verdict | None:
    """A script may leave `srun ... &` behind, or a subshell that will call it. That job is part of the work.

    So all that could still submit is waited for. Only a daemon never ends, and it is named when we give up on it.
    """
    if record.root.header.kind != "run" or context.allocation.scheduler not in ("slurm", "spur"):
        return None
    patience = _IN_A_JOB if context.allocation.job else context.settings.background_wait or float("inf")
    wait, quiet_since = Wait("what the command has left in the background"), time.monotonic()
    before: set[Process] | None = None
    seen: set[Process] = set()
    while ours := processes.members(record, spared) | processes.children() - set(spared):
        seen |= ours
        submitters = {submission.submitter for submission in record.root.submissions()}
        active = [process for process in ours if _name(process) not in _PASSIVE]
        if ours & submitters or any(map(_is_scheduler_shim, active)):
            quiet_since = time.monotonic()
        elif not active and ours == before:  # one look alone could miss a fork
            break
        elif time.monotonic() - quiet_since > patience:
            if not context.allocation.job:
                _tell_of_giving_up(active, patience)
            break
        else:
            wait.tick()
        before = ours
        pause(0.05)
    for submission in record.root.submissions():
        if submission.submitter in seen:
            record.root.mark(f"awaited-{submission.job.token}")
    return None


def _name(process: Process) -> str:
    return Probe().read_or(f"/proc/{process.pid}/comm").strip()


def _is_scheduler_shim(process: Process) -> bool:
    words = command_line_of(process.pid)
    is_shim = "_shim" in words or any(programs.SHIM_FOLDER_PREFIX in word for word in words[1:3])
    return is_shim and any(os.path.basename(word) in shims.SCHEDULER_PROGRAMS for word in words[:7])


def _tell_of_giving_up(active: list[Process], patience: float) -> None:
    names = ", ".join(sorted({_name(process) for process in active} - {""}))
    messages.warn(
        f"ending what the command has left running for {text.duration(patience)}: {names}.",
        "A job that this would still have submitted has not run. Use `wait` in the script, or raise background_wait.",
    )


def tell_of_jobs_left(record: Record) -> None:
    """After a bare exec's success they are its result, and stay."""
    if jobs := [submission.job.id for submission in record.jobs_on_file() if submission.via == "sbatch"]:
        messages.note(f"left to run: job {', '.join(jobs)}. `aicrun cleanup --run {record.key}` ends that.")
