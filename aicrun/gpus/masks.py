"""Visibility variables: the one place where GPUs turn back into numbers."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from aicrun.errors import Refusal
from aicrun.gpus.model import Gpu, Machine, listing

ROCR, HIP, CUDA, OPENCL = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"
MASKS = (ROCR, HIP, CUDA, OPENCL)
NONE = "-1"  # some HIP releases read an empty string as "all"


def numbers(values: Iterable[int]) -> str:
    return ",".join(map(str, values)) or NONE


def select(gpus: Sequence[Gpu], machine: Machine, *, whole_machine: bool = False) -> dict[str, str]:
    """The masks that show exactly `gpus`. The others must be unset: a stale one filters twice.

    They are for a process that reaches what this one does, or with `whole_machine`, every GPU.
    """
    view = machine.gpus if whole_machine else machine.reachable
    if not whole_machine:
        gpus = [gpu for gpu in gpus if not gpu.fenced_off]
    if machine.vendor == "nvidia":
        # vLLM wants integers, and they are certain only when nothing else is in sight.
        everything = len(gpus) in (0, len(view))
        return {CUDA: numbers(range(len(gpus))) if everything else ",".join(uuids(gpus))}
    if _uuids_select(gpus, view, unseen=whole_machine and machine.hidden > 0):
        first = ",".join(gpu.uuid for gpu in gpus)
    elif whole_machine:
        first = numbers(_ordinal(gpu) for gpu in gpus)
    else:
        first = numbers([other.device for other in view].index(gpu.device) for gpu in gpus)
    return {ROCR: first, HIP: numbers(range(len(gpus)))}


def shown(held: Mapping[str, str], machine: Machine) -> list[Gpu]:
    """The GPUs that HIP or CUDA shows a process with these masks. An entry that names none ends its list."""
    layers = (ROCR, HIP if HIP in held else CUDA) if machine.vendor == "amd" else (CUDA,)
    gpus = list(machine.reachable)
    for value in (held[name] for name in layers if name in held):
        known = {name: gpu for at, gpu in enumerate(gpus) for name in (str(at), gpu.uuid) if name}
        gpus = [known[word] for word in itertools.takewhile(known.__contains__, dict.fromkeys(value.split(",")))]
    return gpus


def uuids(gpus: Sequence[Gpu]) -> list[str]:
    if unnamed := [gpu for gpu in gpus if not gpu.uuid]:
        raise Refusal(
            f"the driver gives no UUID for {listing(unnamed)}, and NVIDIA's indices are not reliable.",
            "Put nvidia-smi on PATH, or install aicrun[nvidia].",
        )
    return [gpu.uuid for gpu in gpus]


def _uuids_select(gpus: Sequence[Gpu], view: Sequence[Gpu], *, unseen: bool) -> bool:
    """ROCr selects nothing by a UUID that two GPUs share, as partitions do on older drivers."""
    seen = [gpu.uuid for gpu in view]
    return bool(gpus) and all(g.uuid and seen.count(g.uuid) == 1 and not (unseen and g.partitioned) for g in gpus)


def _ordinal(gpu: Gpu) -> int:
    if gpu.ordinal is None:
        raise Refusal(f"the driver hides {gpu.name} from this process, so no mask can name it.")
    return gpu.ordinal
