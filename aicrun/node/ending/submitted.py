"""The jobs that exec's command has submitted, or was about to, once that command has ended."""

import math
import os
import time
from collections.abc import Collection
from pathlib import Path

from aicrun import messages, programs
from aicrun.containers import shims
from aicrun.containers.context import Context
from aicrun.probe import Probe
from aicrun.records.identity import Process, command_line_of, stat_of
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import processes
from aicrun.schedulers.base import Pause
from aicrun.waiting import Wait

_IN_A_JOB = 1  # there the scheduler itself would have ended them at once
# These submit nothing. The first only wait or serve, and the filters have work to do only while they are awake.
_IDLE = ("sleep", "tail", "ssh-agent", "gpg-agent", "git-credential-", "docker", "podman", "conmon", "catatonit")
_FILTERS = ("cat", "tee", "grep")


def await_background(record: Record, context: Context, spared: Collection[Process], pause: Pause) -> Verdict | None:
    """Wait for the processes that a command under `run` has left. Return a failure if one is still at work.

    A job's script ends as under plain sbatch, where what it leaves is killed and changes nothing.
    """
    if record.root.header.kind != "run":
        return None
    timeout = _IN_A_JOB if context.allocation.job else context.settings.background_wait or math.inf
    wait, quiet_since = Wait("what the command has left in the background"), time.monotonic()
    before: set[Process] | None = None
    while left := processes.members(record, spared) | processes.children() - set(spared):
        active = list(filter(_may_be_at_work, left))
        if any(map(_is_scheduler_shim, active)):
            quiet_since = time.monotonic()
        elif not active and left == before:  # one look alone could miss a fork
            break
        elif active and time.monotonic() - quiet_since > timeout:
            from aicrun.runs import judge

            return None if context.allocation.job else judge.of_leftovers(list(map(_label, sorted(active))), timeout)
        wait.tick()
        before = None if active else left
        pause(0.05)
    return None


def _may_be_at_work(process: Process) -> bool:
    words = command_line_of(process.pid)
    if programs.command_of_myself(words) == "_session":  # one that has adopted another run starts nothing
        return len(Record(Path(words[words.index("_session") + 1])).terms()) < 2
    if (name := _name(process)) in _FILTERS:
        return (stat := stat_of(process.pid)) is not None and stat.state in "RD"
    return name not in _IDLE


def _label(process: Process) -> str:
    """Return its name and id. Its arguments may hold secrets."""
    return f"{_name(process)} (process {process.pid})"


def _name(process: Process) -> str:
    return Probe().read_or(f"/proc/{process.pid}/comm").strip()


def _is_scheduler_shim(process: Process) -> bool:
    words = command_line_of(process.pid)
    is_shim = "_shim" in words or any(programs.SHIM_FOLDER_PREFIX in word for word in words[1:3])
    return is_shim and any(os.path.basename(word) in shims.SCHEDULER_PROGRAMS for word in words[:7])


def tell_of_jobs_left(record: Record) -> None:
    """After a bare exec's success they are its result, and stay."""
    if jobs := [one.job.id for one in record.jobs_on_file() if one.via == "sbatch" and one.job.id]:
        messages.note(f"left to run: job {', '.join(jobs)}. `aicrun cleanup --run {record.key}` ends that.")
