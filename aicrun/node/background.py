"""What a command leaves running when it ends: which of it exec waits for, and who keeps what is meant to last.

Containers that last go to the job's guard, to the allocation, or else to the exec's own watchdog.
"""

import math
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path

from aicrun import messages, programs, trace
from aicrun.containers import labels, shims
from aicrun.containers.context import Context, EngineUse
from aicrun.errors import AicrunError
from aicrun.node.fencing import Fenced
from aicrun.node.roles import Role, Work
from aicrun.records import files
from aicrun.records.identity import Process, all_pids, command_line_of, name_of, stat_of
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import processes
from aicrun.schedulers.slurm import place
from aicrun.waiting import Pause, Wait

_IN_A_JOB = 1  # there the scheduler itself would have ended them at once
# These submit nothing. The first only wait or serve, and the filters have work to do only while they are awake.
_OF_ENGINES = ("docker", "podman", "podman pause", "conmon", "catatonit")
_IDLE = ("sleep", "tail", "ssh-agent", "gpg-agent", "git-credential-", *_OF_ENGINES)
_FILTERS = ("cat", "tee", "grep")
_DONE = "aicrun-done"  # as the name of a process, so that two which are done do not wait for each other


class Background:
    """The containers and processes that may outlast one exec. `above` is the exec that it was started under."""

    def __init__(self, work: Work, role: Role, record: Record, above: Record | None) -> None:
        self.work, self.role, self.record, self.above = work, role, record, above
        self.detaches = False  # the command itself asks for containers that outlive it

    def note(self, fenced: Fenced) -> None:
        """Note what the fenced command means to leave behind."""
        self.detaches = fenced.detaches

    def is_meant_to_last(self, verdict: Verdict) -> bool:
        """Return whether they are to stay. With `keeps` they do even after a failure, for the sake of their logs."""
        if self.work.keeps:
            return self.record.progress().started and verdict.source not in ("cancel", "timeout")
        return self.detaches and not (verdict.code or self.role.is_script or self.role.stands_in)

    def has_anything(self, spared: Collection[Process]) -> bool:
        """Return whether the command may have left a container or a process."""
        return self.detaches or self._has_engines() or bool(processes.members(self.record, spared))

    def leave_to_job(self, verdict: Verdict, context: Context, *, was_warned: bool) -> list[str]:
        """Hand a step's containers to the job for its later steps, and return the names of their engines.

        An exec that the user has typed hands over only what is meant to last.
        """
        job = context.allocation.job
        # A script of --per-node is a step only in name.
        if not (job and context.allocation.has_later_steps and self._has_engines()) or self.role.is_script:
            return []
        is_free = self.above is None or self.above.header.role == "task"
        has_run_its_course = verdict.source == "command" and not (verdict.code and was_warned)
        if has_run_its_course and (self.role.stands_in or (is_free and self.is_meant_to_last(verdict))):
            from aicrun.containers import guard

            with trace.ignoring(AicrunError, OSError):  # the teardown then removes them
                return guard.hand_over_to_job(self.record, context, job)
        return []

    def _has_engines(self) -> bool:
        return bool(files.names(self.record.path / "engines"))


def hand_over_to_allocation(
    step: Record, allocation: Record, context: Context, spared: Collection[Process]
) -> list[EngineUse]:
    """Move the step's engines to the allocation's record, and return the entries there.

    Nothing moves if the step has left processes, since its watchdog relays their output and serves their gate.
    """
    from aicrun.containers.guard import Guards

    with trace.ignoring(AicrunError, OSError):  # the step's own watchdog then keeps the containers
        uses = EngineUse.all_of(step)
        if processes.members(step, [*spared, *(use.guard for use in uses if use.guard)]):
            return []
        uses = [use for use in uses if use.has_anything(f"{labels.EXEC}={step.header.token}")]
        guards = Guards(allocation, context)
        taken = [guards.ensure(use.engine, networks=use.networks, on_unguarded=trace.failure) for use in uses]
        if all(theirs.guarded or not ours.guarded for ours, theirs in zip(uses, taken, strict=True)):
            for use in uses:
                (step.path / f"engines/{use.engine.name}.json").unlink()
            return taken
    return []


def remove_guards(step: Record, taken: Collection[EngineUse]) -> None:
    """Remove the step's own guards, which would take its exit for a kill."""
    from aicrun.containers import removal

    for use in taken:
        with trace.ignoring(AicrunError, OSError):  # the step's result must get out, even if the engine hangs
            removal.remove_guards(use.engine, step.header.token)


def await_processes(record: Record, context: Context, spared: Collection[Process], pause: Pause) -> Verdict | None:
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


def await_other_tasks(has_background: Callable[[], object], pause: Pause) -> None:
    """Wait while this task has left processes and the step's other tasks on this node are still at work.

    The first rank may have started a server for the rest, and Slurm ends that only once all of them are done.
    """
    if not has_background() or not (stepd := place.stepd()) or stepd[0].pid != os.getppid():
        return
    with trace.ignoring(OSError):  # without the new name, two tasks could wait for each other
        with open("/proc/self/comm", "w") as name:
            name.write(_DONE)
        while has_background() and any(map(_is_at_work, all_pids())):
            pause(0.1)


def tell_of_jobs_left(record: Record) -> None:
    """Name the jobs that a bare exec has submitted. After its success they are its result, and stay."""
    if jobs := [one.job.id for one in record.jobs_on_file() if one.via == "sbatch" and one.job.id]:
        messages.note(f"left to run: job {', '.join(jobs)}. `aicrun cleanup --run {record.key}` ends that.")


def _may_be_at_work(process: Process) -> bool:
    words = command_line_of(process.pid)
    if programs.command_of_myself(words) == "_session":  # one that has adopted another run starts nothing
        return len(Record(Path(words[words.index("_session") + 1])).terms()) < 2
    if (name := name_of(process.pid)) in _FILTERS:
        return (stat := stat_of(process.pid)) is not None and stat.state in "RD"
    return name not in _IDLE


def _label(process: Process) -> str:
    """Return a process's name and id, but not its arguments, which may hold secrets."""
    return f"{name_of(process.pid)} (process {process.pid})"


def _is_scheduler_shim(process: Process) -> bool:
    words = command_line_of(process.pid)
    is_shim = "_shim" in words or any(programs.SHIM_FOLDER_PREFIX in word for word in words[1:3])
    return is_shim and any(os.path.basename(word) in shims.SCHEDULER_PROGRAMS for word in words[:7])


def _is_at_work(pid: int) -> bool:
    """Return whether a process is another task of this step that has not finished its command."""
    stat = stat_of(pid)
    return stat is not None and stat.ppid == os.getppid() and stat.state not in "ZX" and name_of(pid) != _DONE
