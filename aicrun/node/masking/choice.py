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


def for_command(
    command: Sequence[str],
    context: Context,
    machine: Machine,
    parent: Context | None,
    *,
    is_nested: bool,
    obeys: bool = True,
) -> Masking:
    """A task also does what the script that started it has in mind. One that `obeys` keeps its caller's masks."""
    above = parent.masking if parent else Masking()
    wishes = caller.wishes(context.allocation, machine.vendor, above.values, is_nested=is_nested) if obeys else {}
    if context.allocation.node_count > 1:  # one that a launcher has brought from another node is nobody's wish
        wishes = {name: wish for name, wish in wishes.items() if "GPU-" not in wish.value or wish.within(machine.gpus)}
    return decide(context, machine, Usage.of(sources.text_of(command)) | above.usage, wishes)


def decide(context: Context, machine: Machine, used: Usage, wishes: dict[str, Wish]) -> Masking:
    allocation, setting = context.allocation, context.settings.masks
    if not machine.total:
        return Masking(used)
    if machine.vendor == "nvidia":  # it has only the one
        gpus = _granted(wishes.get(CUDA), allocation.gpus)
        by_uuid = gpus and allocation.node_count > 1 and not allocation.portable
        return Masking(used, {CUDA: ",".join(masks.uuids(gpus))} if by_uuid else masks.select(gpus, machine))

    first = _granted(wishes.get(ROCR), [gpu for gpu in allocation.gpus if not gpu.fenced_off])
    upper = wishes.get(HIP) or wishes.get(CUDA)
    second = first if upper and ROCR in wishes and upper.value == wishes[ROCR].value else _granted(upper, first)
    names = usage.chosen(setting, used, [name for name in MASKS if name in os.environ])
    if second != first and upper:
        names |= {upper.name}
    is_fence = list(first) != list(machine.reachable)
    if is_fence and ROCR not in names:
        names.add(ROCR)
        if setting != "auto":
            messages.warn(f"{ROCR} is exported though `masks` leaves it out, since nothing else hides the other GPUs.")

    lower = masks.select(first, machine)[ROCR]
    reads_numbers = ROCR in (used.named if setting == "auto" else names) and not used.has_engine
    positions = masks.numbers(map(first.index, second))
    # A UUID is right in a container that has passed the fence by, but only a number is right on another node.
    if allocation.portable and (allocation.node_count > 1 or reads_numbers):
        lower = masks.numbers(map(machine.reachable.index, first))
    elif is_fence and used.undoes_rocr and second:
        positions = ",".join(lower.split(",")[first.index(gpu)] for gpu in second)  # right without ROCr's mask
    if reads_numbers and used.reckons and allocation.node_count == 1:
        lower = masks.numbers(map(machine.reachable.index, first))
    return Masking(used, {name: lower if name == ROCR else positions for name in MASKS if name in names})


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
