"""Finding the Slurm job and step that this process is in, and what slurmstepd gave it.

Variables are inherited by the wrong processes, so they count last. /proc shows the variables that a process got with
its present program. So they are slurmstepd's own only in the first process below it, and only while that still runs
what it was started with.
"""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from aicrun import programs, text
from aicrun.probe import Probe
from aicrun.records.identity import Process, ancestors, command_line_of, environment_of
from aicrun.schedulers import hostlist
from aicrun.schedulers.base import Place

_SPECIAL_STEPS = {"4294967290": "interactive", "4294967291": "batch", "4294967292": "extern"}
# With cgroup v2, Slurm 26.05 names a job's cgroup by its SLUID: an s and 13 digits of base 32.
_CGROUP = re.compile(r"(?m)slurm.*?/(?:job_([0-9]+)|(s[0-9A-HJKMNP-TV-Z]{13})(?=/|$))(?:/step_(\w+))?")

_SHARING = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
_LAUNCH_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", *_SHARING)
_OUR_ENTRIES = ("_job", "_task")  # nothing of the user's runs before these


class LaunchGpus(NamedTuple):
    """The GPUs that slurmstepd named when it started a script or task. They stand in where a site hides the IDX."""

    indices: list[int]
    shared: bool  # the indices then count shards, and not GPUs


def from_cgroup(probe: Probe, pid: int | str = "self") -> Place | None:
    """Return the place that a process's cgroup names. Its job is a number or a SLUID."""
    found = _CGROUP.findall(probe.read_or(f"/proc/{pid}/cgroup"))
    if not found:
        return None
    number, unique, step = max(found, key=lambda groups: bool(groups[2]))
    return _place(number or unique, step)


def sluid(probe: Probe) -> str:
    """Return the name of our job's cgroup, if that is not its number. Only the controller can translate it."""
    place = from_cgroup(probe)
    return place.job if place and not text.is_number(place.job) else ""


def stepd() -> tuple[Process, Place] | None:
    """Return the slurmstepd above us, and its step. It names that in its title, and lives as long as the step."""
    for process in ancestors():
        if served := _served_by(process.pid):
            return process, served
    return None


def stepd_sockets(job: str, *, lasting: bool = False) -> str:
    """Return a pattern for the sockets of a job's slurmstepds, or of those that live as long as the job does."""
    steps = "|".join(_SPECIAL_STEPS) if lasting else "[0-9]+"
    return rf"/\S+_{job}\.(?:{steps})(?:\.[0-9]+)?"


def _served_by(pid: int) -> Place | None:
    match = re.match(r"slurmstepd: \[([0-9]+)\.(\w+)", Probe().read_or(f"/proc/{pid}/cmdline"))
    return _place(match[1], match[2]) if match else None


def proven(probe: Probe) -> Place | None:
    """Return the job's number and the step, if the kernel shows them."""
    place = None if sluid(probe) else from_cgroup(probe)
    if place and place.step:
        return place
    above = probe.ask("slurmstepd", lambda: (found := stepd()) and found[1])
    return Place(*above) if above else place


def claimed(probe: Probe) -> Place:
    """Return the job and step that the variables name, which may be another job's."""
    job, step = probe.var("SLURM_JOB_ID") or "", probe.var("SLURM_STEP_ID") or ""
    if place := from_cgroup(probe):
        step = place.step or step  # a cgroup that does not give the job's number still gives the step
    return _place(job, step) if text.is_number(job) else Place()


def _place(job: str, step: str) -> Place:
    return Place(job, _SPECIAL_STEPS.get(step, step))


def launch_gpus(probe: Probe, here: Place) -> LaunchGpus | None:
    """Return the GPUs that slurmstepd named, or None for a login, or if their variable has been dropped."""
    variables = probe.ask("variables from slurmstepd", lambda: _launch_variables(here))
    if variables.get("SLURM_JOB_ID") != here.job:
        return None
    if here.step in ("batch", "interactive"):
        listed = variables.get("SLURM_JOB_GPUS", "")
    elif text.is_number(here.step) and variables.get("SLURM_STEP_ID") == here.step:
        listed = variables.get("SLURM_STEP_GPUS", "")
    else:
        return None
    return LaunchGpus(sorted(hostlist.indices(listed)), any(name in variables for name in _SHARING))


def is_untouched(probe: Probe, here: Place, step_name: Callable[[], str]) -> bool:
    """Return whether no `exec` or `env` can have changed those variables. A step is named after its program."""

    def look() -> bool:
        first = _first_process(here)
        if first is None:
            return False
        words = command_line_of(first.pid)
        if programs.command_of_myself(words) in _OUR_ENTRIES:
            return True
        # Only a script counts, named after its interpreter and that one's option. One shell looks like the next.
        started = "slurm_script" if here.step == "batch" else step_name()
        return bool(started) and started in map(os.path.basename, words[1:3])

    return probe.ask("slurmstepd's program still runs", look)


def _launch_variables(here: Place) -> dict[str, str]:
    first = _first_process(here)
    variables = environment_of(first.pid) if first else {}
    return {name: value for name, value in variables.items() if name in _LAUNCH_VARIABLES}


def _first_process(here: Place) -> Process | None:
    """Return the process that slurmstepd started for this step, which is this one or an ancestor."""
    found = stepd()
    if found is None or found[1] != here:
        return None
    first = Process.current()
    for process in ancestors():
        if process == found[0]:
            break
        first = process
    return first
