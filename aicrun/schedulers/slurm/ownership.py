"""Weighing the evidence of which GPUs a process in a job of Slurm or SPUR owns. Nothing here does I/O."""

from typing import NamedTuple

from aicrun import text
from aicrun.errors import Refusal
from aicrun.gpus.model import Gpu, Machine, listing
from aicrun.schedulers import hostlist
from aicrun.schedulers.base import unknown_gpus


class Clues(NamedTuple):
    """All that is known of a process's GPUs."""

    machine: Machine
    step: str  # a number for an srun step; else batch, extern, interactive or unknown
    held: list[int] | None  # the IDX on this node, from the controller or else slurmstepd; None if unknown
    table: list[Gpu | None] | None  # by IDX, with None for a GPU that the driver hides; None if unknown
    variable: str | None  # SLURM_STEP_GPUS in a step, SLURM_JOB_GPUS in a batch script
    evidence: list[str]
    unbound: int = 0  # how many GPUs a step has on this node, where the variable does not name them
    scheduler: str = "Slurm"

    @property
    def in_step(self) -> bool:
        return text.is_number(self.step)

    @property
    def listed(self) -> list[int]:
        return hostlist.indices(self.variable or "")

    @property
    def stated_count(self) -> int:
        return self.unbound or len(self.listed)


def owned(clues: Clues) -> list[Gpu]:
    """Return the GPUs that the process owns, by the kernel, then the controller, then the variable. All must agree."""
    held, listed = clues.held, clues.listed
    if held == [] or (clues.in_step and clues.variable == "" and not clues.unbound):
        return []
    if held is not None and clues.step == "batch" and listed and listed != held:
        raise _conflict(clues, f"{clues.scheduler}'s variable disagrees with its controller")
    if held is None or clues.table is None:
        return _by_kernel(clues)
    return _by_table(clues, held, clues.table)


def rest_of_job(clues: Clues, gpus: list[Gpu]) -> tuple[Gpu, ...] | None:
    """Return the job's GPUs on this node beyond a step's own, or None if they cannot all be named."""
    if not clues.in_step or (clues.held is not None and len(clues.held) == len(gpus)):
        return ()
    named = [gpu for index, gpu in enumerate(clues.table or ()) if gpu and index in (clues.held or ())]
    return tuple(gpu for gpu in named if gpu not in gpus) if clues.held and len(named) == len(clues.held) else None


def _by_kernel(clues: Clues) -> list[Gpu]:
    """Return the GPUs that the kernel allows. The scheduler's answer is incomplete, and must confirm their number."""
    machine, held, table = clues.machine, clues.held, clues.table
    if held is None and not clues.stated_count and not machine.reachable:
        return []
    expected = clues.stated_count if clues.in_step or held is None else len(held)
    left = [gpu for gpu in machine.reachable if table is None or gpu in table]
    if expected and len(left) == expected and (machine.is_confined or held is not None):
        return left
    incomplete = f"{clues.scheduler}'s answer is incomplete"
    if machine.is_confined:
        raise _conflict(clues, f"{incomplete}, and does not confirm how many GPUs the kernel should allow")
    raise _conflict(clues, f"the kernel does not confine the job, and {incomplete}")


def _by_table(clues: Clues, held: list[int], table: list[Gpu | None]) -> list[Gpu]:
    """Return the GPUs that the scheduler names, if the kernel allows them."""
    if held[-1] >= len(table):
        raise _conflict(clues, f"the job holds IDX {held[-1]}, but gres.conf lists {text.count(len(table), 'GPU')}")
    allowed = [gpu for index in held if (gpu := table[index]) and not gpu.fenced_off]
    if len(allowed) < len(held):
        # A step or task has a cgroup of its own. With per-task binding its variable has the
        # right length but may hold another task's numbers.
        if clues.in_step and (len(allowed) == clues.stated_count or (clues.variable is None and allowed)):
            return allowed
        raise _conflict(clues, f"the kernel denies GPUs that {clues.scheduler} says we hold")
    if not clues.in_step or clues.unbound:  # nothing tells an unconfined, unbound step's share from the job's
        return allowed
    if clues.variable is None:
        raise _conflict(clues, "this is a step, and the variables that name its GPUs have been cleared")
    if not set(clues.listed) <= set(held):
        raise _conflict(clues, "the step's variable names GPUs outside the job")
    return [gpu for index in clues.listed if (gpu := table[index])]


def _conflict(clues: Clues, what: str) -> Refusal:
    return unknown_gpus(what, *clues.evidence)


def kernel_evidence(machine: Machine) -> str:
    """Return a line that says which GPUs the kernel allows."""
    if not machine.is_confined:
        return f"kernel: denies none of the {text.count(machine.total, 'GPU')}"
    if not machine.reachable:
        return f"kernel: allows none of the {text.count(machine.total, 'GPU')}"
    return f"kernel: allows only {listing(machine.reachable)}, of {text.count(machine.total, 'GPU')}"
