"""The GPUs that slurmstepd named when it started this script or task.

They stand in for the controller's IDX where a site hides that. /proc shows the variables that a process
got with its present program. So they are slurmstepd's own only in the first process below it, and
only while that still runs what it was started with.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from aicrun import programs, text
from aicrun.probe import Probe
from aicrun.records.identity import Process, ancestors, environment_of
from aicrun.schedulers import hostlist
from aicrun.schedulers.base import Place
from aicrun.schedulers.slurm import place

_SHARING = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", *_SHARING)
_OUR_ENTRIES = ("_job", "_task")  # nothing of the user's runs before these


class Handout(NamedTuple):
    indices: list[int]
    shared: bool  # the indices then count shards, and not GPUs


def of(probe: Probe, here: Place) -> Handout | None:
    """None for a login, and where that process has dropped its variables."""
    variables = probe.ask("variables from slurmstepd", lambda: _variables(here))
    if variables.get("SLURM_JOB_ID") != here.job:
        return None
    if here.step in ("batch", "interactive"):
        listed = variables.get("SLURM_JOB_GPUS", "")
    elif text.is_number(here.step) and variables.get("SLURM_STEP_ID") == here.step:
        listed = variables.get("SLURM_STEP_GPUS", "")
    else:
        return None
    return Handout(sorted(hostlist.indices(listed)), any(name in variables for name in _SHARING))


def is_untouched(probe: Probe, here: Place, step_name: Callable[[], str]) -> bool:
    """Whether no `exec` or `env` can have changed those variables. By default a step is named after its program."""

    def look() -> bool:
        first = _first_process(here)
        if first is None:
            return False
        words = Probe().read_or(f"/proc/{first.pid}/cmdline").split("\0")
        if programs.command_of_myself(words) in _OUR_ENTRIES:
            return True
        # Only a script counts, named after its interpreter and that one's option. One shell looks like the next.
        started = "slurm_script" if here.step == "batch" else step_name()
        return bool(started) and started in map(os.path.basename, words[1:3])

    return probe.ask("slurmstepd's program still runs", look)


def _variables(here: Place) -> dict[str, str]:
    first = _first_process(here)
    variables = environment_of(first.pid) if first else {}
    return {name: value for name, value in variables.items() if name in _NAMES}


def _first_process(here: Place) -> Process | None:
    found = place.stepd()
    if found is None or found[1] != here:
        return None
    first = Process.current()
    for process in ancestors():
        if process == found[0]:
            break
        first = process
    return first
