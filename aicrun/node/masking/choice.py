"""Which masks a command gets, and their values."""

import os
from collections.abc import Sequence

from aicrun import messages
from aicrun.containers.context import Context
from aicrun.gpus import masks, usage
from aicrun.gpus.masks import CUDA, HIP, MASKS, ROCR
from aicrun.gpus.model import Gpu, Machine, listing
from aicrun.gpus.usage import Masking, Usage
from aicrun.node.masking import caller, sources
from aicrun.node.masking.caller import Wish
from aicrun.records.identity import command_line_of


def for_command(
    command: Sequence[str],
    context: Context,
    machine: Machine,
    parent: Context | None,
    *,
    is_nested: bool,
    obeys: bool = True,
) -> Masking:
    """Return the masks for a command. One that `obeys` keeps to the masks that its caller has set."""
    above = parent.masking if parent else Masking()
    wishes = caller.wishes(context.allocation, machine.vendor, above.values, is_nested=is_nested) if obeys else {}
    if context.allocation.node_count > 1:  # one that a launcher has brought from another node is nobody's wish
        wishes = {name: wish for name, wish in wishes.items() if "GPU-" not in wish.value or wish.within(machine.gpus)}
    used = _usage_of(command)
    # A task that shows nothing itself, such as an MPI daemon, does what the script that started it has in mind.
    return decide(context, machine, above.usage if used == Usage() else used, wishes)


def for_calling_script(context: Context, machine: Machine) -> Masking:
    """Return the masks for the shell script that has started this process, or the default ones if there is none."""
    shell = command_line_of(os.getppid())
    is_script = shell[1:] and os.path.basename(shell[0]) in sources.SHELLS
    return decide(context, machine, _usage_of(shell) if is_script else Usage(), {})


def _usage_of(command: Sequence[str]) -> Usage:
    found = sources.read(command)
    return Usage.of(found.text, runs_python=found.runs_python)


def decide(context: Context, machine: Machine, used: Usage, wishes: dict[str, Wish]) -> Masking:
    allocation, setting = context.allocation, context.settings.masks
    if not machine.total:
        return Masking(used)
    if machine.vendor == "nvidia":
        gpus = _granted(wishes.get(CUDA), allocation.gpus)
        by_uuid = gpus and allocation.is_bound_to_node
        values = {CUDA: ",".join(masks.uuids(gpus))} if by_uuid else masks.select(gpus, machine)
        return Masking(used, values, "NVIDIA has no other")

    first = _granted(wishes.get(ROCR), [gpu for gpu in allocation.gpus if not gpu.fenced_off])
    upper = wishes.get(HIP) or wishes.get(CUDA)
    second = first if upper and ROCR in wishes and upper.value == wishes[ROCR].value else _granted(upper, first)
    names, reason = usage.chosen(setting, used, len(allocation.gpus))
    if second != first and upper:
        names |= {upper.name}
    is_fence = list(first) != list(machine.reachable)
    if is_fence and ROCR not in names and setting != "auto":
        messages.warn(f"{ROCR} is exported though `masks` leaves it out, since nothing else hides the other GPUs.")
    if is_fence or (setting == "auto" and allocation.is_bound_to_node):
        names.add(ROCR)

    # A UUID is right in a container that has passed the fence by, but only a number is right on another node.
    if allocation.node_count > 1:
        by_number = allocation.portable
    else:
        by_number = used.computes or (allocation.portable and ROCR in (used.named if setting == "auto" else names))
    lower = masks.numbers(map(machine.reachable.index, first)) if by_number else masks.select(first, machine)[ROCR]
    positions = masks.numbers(map(first.index, second))
    if is_fence and used.drops_rocr and second:  # these are right without ROCr's mask too
        positions = masks.select(second, machine)[ROCR]
    return Masking(used, {name: lower if name == ROCR else positions for name in MASKS if name in names}, reason)


def _granted(wish: Wish | None, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
    if wish is None or not gpus:
        return gpus
    if (wanted := wish.within(gpus)) is not None:
        return wanted
    if wish.value != masks.numbers(range(len(gpus))):
        messages.warn(
            f"{wish.name}={wish.value} is overridden: the command gets {listing(gpus)}.",
            f"To use fewer, count from 0 behind aicrun (`aicrun exec -- env {HIP}=0 CMD`). See the setting `masks`.",
        )
    return gpus
