"""Which Slurm job and step this process is in. Variables are inherited by the wrong processes, so they come last."""

import re

from aicrun import text
from aicrun.probe import Probe
from aicrun.records.identity import Process, ancestors
from aicrun.schedulers.base import Place

_SPECIAL_STEPS = {"4294967290": "interactive", "4294967291": "batch", "4294967292": "extern"}
# With cgroup v2, Slurm 26.05 names a job's cgroup by its SLUID: an s and 13 digits of base 32.
_CGROUP = re.compile(r"(?m)slurm.*?/(?:job_([0-9]+)|(s[0-9A-HJKMNP-TV-Z]{13})(?=/|$))(?:/step_(\w+))?")


def from_cgroup(probe: Probe, pid: int | str = "self") -> Place | None:
    """Its job is a number or a SLUID."""
    found = _CGROUP.findall(probe.read_or(f"/proc/{pid}/cgroup"))
    if not found:
        return None
    number, unique, step = max(found, key=lambda groups: bool(groups[2]))
    return _place(number or unique, step)


def sluid(probe: Probe) -> str:
    """The name of our job's cgroup, if that is not its number. Only the controller can translate it."""
    place = from_cgroup(probe)
    return place.job if place and not text.is_number(place.job) else ""


def stepd() -> tuple[Process, Place] | None:
    """The slurmstepd above us, which names its step in its title and lives as long as the step."""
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
    """The job's number and the step, from the kernel."""
    place = None if sluid(probe) else from_cgroup(probe)
    if place and place.step:
        return place
    above = probe.ask("slurmstepd", lambda: (found := stepd()) and found[1])
    return Place(*above) if above else place


def claimed(probe: Probe) -> Place:
    job, step = probe.var("SLURM_JOB_ID") or "", probe.var("SLURM_STEP_ID") or ""
    if place := from_cgroup(probe):
        step = place.step or step  # a cgroup that does not give the job's number still gives the step
    return _place(job, step) if text.is_number(job) else Place()


def _place(job: str, step: str) -> Place:
    return Place(job, _SPECIAL_STEPS.get(step, step))
