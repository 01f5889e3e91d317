"""Weighing the evidence of which GPUs a process in a Slurm job owns. Nothing here does I/O."""

from typing import NamedTuple

from aicrun import text
from aicrun.errors import Refusal
from aicrun.gpus.model import Gpu, Machine, listing
from aicrun.schedulers import hostlist


class Facts(NamedTuple):
    machine: Machine
    step: str  # a number for an srun step; else batch, extern, interactive or unknown
    held: list[int] | None  # the IDX on this node, from the controller or else slurmstepd; None if unknown
    table: list[Gpu | None] | None  # by IDX, with None for a GPU that the driver hides; None if unknown
    variable: str | None  # SLURM_STEP_GPUS in a step, SLURM_JOB_GPUS in a batch script
    evidence: list[str]


def owned(facts: Facts) -> list[Gpu]:
    """The kernel first, then the controller, then the variable; each later one cross-checks."""
    machine, held, table = facts.machine, facts.held, facts.table
    in_step = text.is_number(facts.step)
    listed = hostlist.indices(facts.variable or "")

    def conflict(what: str) -> Refusal:
        return Refusal(f"cannot tell which GPUs are ours: {what}.", *facts.evidence)

    if held == [] or (in_step and facts.variable == ""):
        return []
    if held is not None and facts.step == "batch" and listed and listed != held:
        raise conflict("Slurm's variable disagrees with its controller")
    if held is None and not listed and not machine.reachable:
        return []
    if held is None or table is None:
        expected = len(listed) if in_step or held is None else len(held)
        enforced = len(machine.reachable) < machine.total
        left = [gpu for gpu in machine.reachable if table is None or gpu in table]
        if expected and len(left) == expected and (enforced or held is not None):
            return left
        if enforced:
            raise conflict("Slurm's answer is incomplete, and does not confirm how many GPUs the kernel should allow")
        raise conflict("the kernel does not confine the job, and Slurm's answer is incomplete")
    if held[-1] >= len(table):
        raise conflict(f"the job holds IDX {held[-1]}, but gres.conf lists {text.count(len(table), 'GPU')}")

    allowed = [gpu for index in held if (gpu := table[index]) and not gpu.fenced_off]
    if len(allowed) < len(held):
        # A step or task has a cgroup of its own. With per-task binding its variable has the
        # right length but may hold another task's numbers.
        if in_step and (len(allowed) == len(listed) or (facts.variable is None and allowed)):
            return allowed
        raise conflict("the kernel denies GPUs that Slurm says we hold")
    if not in_step:
        return allowed
    if facts.variable is None:
        raise conflict("this is a step, and the variables that name its GPUs have been cleared")
    if not set(listed) <= set(held):
        raise conflict("the step's variable names GPUs outside the job")
    return [gpu for index in listed if (gpu := table[index])]


def kernel_evidence(machine: Machine) -> str:
    if len(machine.reachable) == machine.total:
        return f"kernel: denies none of the {text.count(machine.total, 'GPU')}"
    if not machine.reachable:
        return f"kernel: allows none of the {text.count(machine.total, 'GPU')}"
    return f"kernel: allows only {listing(machine.reachable)}, of {text.count(machine.total, 'GPU')}"
