"""Which Slurm job and step this process is in. Variables are inherited by the wrong processes, so they come last."""

import re

from aicrun import text
from aicrun.probe import Probe
from aicrun.records.identity import Process, ancestors
from aicrun.schedulers.base import Place

_SPECIAL_STEPS = {"4294967290": "interactive", "4294967291": "batch", "4294967292": "extern"}


def from_cgroup(probe: Probe, pid: int | str = "self") -> Place | None:
    found = re.findall(r"(?m)slurm.*?/job_([0-9]+)(?:/step_(\w+))?", probe.read_or(f"/proc/{pid}/cgroup"))
    return _place(*max(found, key=lambda pair: bool(pair[1]))) if found else None


def stepd() -> tuple[Process, Place] | None:
    """The slurmstepd above us, which names its step in its title and lives as long as the step."""
    for process in ancestors():
        title = Probe().read_or(f"/proc/{process.pid}/cmdline")
        if match := re.match(r"slurmstepd: \[([0-9]+)\.(\w+)", title):
            return process, _place(match[1], match[2])
    return None


def proven(probe: Probe) -> Place | None:
    if (place := from_cgroup(probe)) and place.step:
        return place
    above = probe.ask("slurmstepd", lambda: (found := stepd()) and found[1])
    return Place(*above) if above else place


def claimed(probe: Probe) -> Place:
    job, step = probe.var("SLURM_JOB_ID") or "", probe.var("SLURM_STEP_ID") or ""
    return _place(job, step) if text.is_number(job) else Place()


def _place(job: str, step: str) -> Place:
    return Place(job, _SPECIAL_STEPS.get(step, step))
