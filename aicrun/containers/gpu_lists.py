"""The user's GPU lists, and what they must become inside the container.

Integers below n, and owned UUIDs, mean what they say. Any spelling of the whole allocation means
all of it. Everything else is refused: it can only be a number from somebody's view of the host.
"""

import re
from collections.abc import Mapping, Sequence

from aicrun.containers.request import View
from aicrun.errors import Refusal
from aicrun.gpus import masks
from aicrun.gpus.masks import CUDA, HIP, NONE, OPENCL, ROCR
from aicrun.gpus.model import Gpu, Machine, listing
from aicrun.schedulers import hostlist
from aicrun.schedulers.base import Allocation


def resolve(name: str, value: str, gpus: Sequence[Gpu], allocation: Allocation, machine: Machine) -> list[Gpu]:
    """The GPUs that a list means, in its order, for a container that has `gpus`."""
    words = _words(value)
    if words == [NONE] or not (words or gpus):
        return []
    meant = [_one(word, gpus) for word in words]
    if words and all(meant):
        return [gpu for gpu in dict.fromkeys(meant) if gpu]
    if words and any(set(words) == spelling for spelling in _whole(gpus, allocation, machine)):
        return list(gpus)
    raise Refusal(
        f"{name}={value} does not name GPUs of {allocation.owner}." if words else f"{name} is empty.",
        f"The container has {listing(gpus)}" + (f", numbered {masks.numbers(range(len(gpus)))}." if gpus else "."),
        "Use those numbers, or -1 for no GPU, or leave it out to get all of them.",
    )


def translate(
    given: Mapping[str, str],
    gpus: tuple[Gpu, ...],
    view: View,
    allocation: Allocation,
    machine: Machine,
    *,
    needs_hip: bool,
) -> tuple[tuple[Gpu, ...], dict[str, str]]:
    """The container's GPUs and masks. HIP counts within what ROCr leaves, and the two must agree.

    PyTorch rejects a HIP list longer than ROCr's, Ray a ROCr list without a HIP list, and vLLM
    a CUDA list that differs from HIP's or holds UUIDs.
    """
    if view == "own" and not gpus:  # an inherited mask is harmless where there is no GPU
        return gpus, {
            name: NONE for name in masks.MASKS if name in given or (name == HIP and (ROCR in given or needs_hip))
        }
    layered = machine.vendor == "amd"
    first = resolve(ROCR, given[ROCR], gpus, allocation, machine) if layered and ROCR in given else list(gpus)
    # exec unsets these two on AMD, so a script's `-e CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES` passes nothing.
    stated = [name for name in given if given[name].strip() or not (layered and name in (CUDA, OPENCL))]
    obeyed = (HIP, CUDA, OPENCL) if layered else (CUDA,)
    name = next((name for name in obeyed if name in stated), None)
    second = _within(name, given[name], first, gpus, allocation, machine) if name else first

    env = {}
    if view != "own":
        wanted = first if layered else second
        first = list(gpus := tuple(gpu for gpu in gpus if gpu in wanted))
        env = masks.select(gpus, machine, whole_machine=view == "machine")
        if not layered:
            return gpus, env
    elif layered and ROCR in given:
        env[ROCR] = masks.numbers(map(gpus.index, first))
    followers = {*given, *([HIP] if env or needs_hip else [])} - {ROCR}
    positions = masks.numbers(map(first.index, second))
    return gpus, env | {name: positions for name in (HIP, CUDA, OPENCL) if name in followers}


def _within(
    name: str, value: str, first: list[Gpu], gpus: Sequence[Gpu], allocation: Allocation, machine: Machine
) -> list[Gpu]:
    words = _words(value)
    meant = [_one(word, first) for word in words]
    if words and all(meant):
        return [gpu for gpu in dict.fromkeys(meant) if gpu]
    # It was not written with the first mask in mind, as in ROCR=1 CUDA=1: take the GPUs that both mean.
    named = resolve(name, value, gpus, allocation, machine)
    common = [gpu for gpu in named if gpu in first]
    if named and first and not common:
        raise Refusal(f"{name}={value} and {ROCR} have no GPU in common.", f"Leave {ROCR} out.")
    return common


def _words(value: str) -> list[str]:
    words = [word.strip() for word in value.strip().strip("\"'").split(",") if word.strip()]
    ranges = (hostlist.indices(w) if re.fullmatch(r"[0-9]{1,3}-[0-9]{1,3}", w) else [w] for w in words)
    return [_plain(str(word)) for expanded in ranges for word in expanded]


def _plain(word: str) -> str:
    """AMD's toolkit writes a UUID as 0x..."""
    return re.sub("^0x(?=[0-9a-f]{16}$)", "gpu-", word.lower())


def _one(word: str, gpus: Sequence[Gpu]) -> Gpu | None:
    if word.startswith("gpu-") and len(word) > 4:
        matches = [gpu for gpu in gpus if gpu.uuid.lower().startswith(word)]
        return matches[0] if len(matches) == 1 else None
    return next((gpu for at, gpu in enumerate(gpus) if word == str(at)), None)


def _whole(gpus: Sequence[Gpu], allocation: Allocation, machine: Machine) -> list[set[str]]:
    """Each way to write all the GPUs of the container, or of its job."""
    numberings: list[Mapping[str, object]] = [
        allocation.ids or {},
        {gpu.device: gpu.ordinal for gpu in machine.gpus},
        {gpu.device: at for at, gpu in enumerate(machine.reachable)},
        {gpu.device: at for at, gpu in enumerate(machine.by_pci() or ())},
        {gpu.device: at for at, gpu in enumerate(allocation.gpus)},
        {gpu.device: gpu.uuid.lower() for gpu in allocation.gpus},
    ]
    return [
        {str(numbering[gpu.device]) for gpu in group}
        for numbering in numberings
        for group in (gpus, allocation.gpus)
        if all(gpu.device in numbering for gpu in group)
    ]
