"""The GPUs that slurmstepd named when it started this script or task.

They stand in for the controller's IDX where a site hides that. The variables are read from the first
process below slurmstepd, as it was started, so what the script has set since then does not count.
"""

from typing import NamedTuple

from aicrun import text
from aicrun.errors import AicrunError
from aicrun.probe import Probe
from aicrun.records.identity import Process, ancestors, environment_of
from aicrun.schedulers import hostlist
from aicrun.schedulers.base import Place
from aicrun.schedulers.slurm import place

_SHARING = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", *_SHARING)


class Launch(NamedTuple):
    indices: list[int]
    shared: bool  # the indices then count shards, and not GPUs


def of(probe: Probe, here: Place) -> Launch | None:
    """None for a login, and where that process has replaced its variables."""
    try:
        variables = probe.ask("variables from slurmstepd", lambda: _variables(here))
    except AicrunError:  # an older snapshot
        return None
    if variables.get("SLURM_JOB_ID") != here.job:
        return None
    if here.step in ("batch", "interactive"):
        listed = variables.get("SLURM_JOB_GPUS", "")
    elif text.is_number(here.step) and variables.get("SLURM_STEP_ID") == here.step:
        listed = variables.get("SLURM_STEP_GPUS", "")
    else:
        return None
    return Launch(sorted(hostlist.indices(listed)), any(name in variables for name in _SHARING))


def _variables(here: Place) -> dict[str, str]:
    found = place.stepd()
    if found is None or found[1] != here:
        return {}
    first = Process.current()
    for process in ancestors():
        if process == found[0]:
            break
        first = process
    return {name: value for name, value in environment_of(first.pid).items() if name in _NAMES}
