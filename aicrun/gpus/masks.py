"""Visibility variables: which of them a command gets, and their values. Nothing here does I/O.

This is the one place where GPUs turn back into numbers. HIP reads CUDA's mask only while its own is unset, so a command
that may choose GPUs by CUDA's must not get HIP's.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from aicrun.errors import Refusal
from aicrun.gpus.model import Gpu, Machine, listing
from aicrun.settings import MASK_WORDS

ROCR, HIP, CUDA, OPENCL = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"
MASKS = (ROCR, HIP, CUDA, OPENCL)
NONE = "-1"  # some HIP releases read an empty string as "all"

_BY_WORD = dict(zip(MASK_WORDS, MASKS, strict=True))
# An assignment in a shell, csh, make or Python. A container's option is none, and nor is a copy of HIP's mask.
_SETS = r"""(?<!-e )(?<!--env )(?<![$={{]){0}(["']\]?)?\s*[:?]?=(?!=|["']?\$\{{?({0}|HIP_V))|{0}["']:|setenv\s+{0}"""
_READS_HIP = rf"""(\$[{{(]?|-[ex] |--env[ =]|printenv ){HIP}|["']{HIP}["'](?!\]? *(=[^=]|:))"""
# As in `echo "GPUs: $HIP_VISIBLE_DEVICES"`, which does no harm without that mask, except under `set -u`.
_LOGS_HIP = rf"(?m)(?<![(`])\becho (?=[^\n;&$\w]*\w[^\n;&]*\$\{{?{HIP})[^\n;&|>()`?\\]*(?=$|[;&])"
_FAILS_ON_UNSET = r"(\bset|sh) -\w*u|nounset"
_USES_RAY = r"(\bimport|\bfrom|-m) +(ray|vllm)\b|\bray start\b|\bvllm serve\b"
_DROPS_ROCR = (
    rf"""(\bunset(env)?\b[^\n;&|]*|-u ?|pop\(["']|del \S*["']){ROCR}|\benv -i\b|\bunset +"?\$"""
    rf"""|{ROCR}="?\$\{{?(CUDA|HIP)_V"""
)
_ARITHMETIC = r"\$\(\(|\bint\(|\bmap\(int|\bexpr\b"
_RAY = "uses Ray or vLLM"


def numbers(values: Iterable[int]) -> str:
    """Return the value of a mask that lists these numbers."""
    return ",".join(map(str, values)) or NONE


def select(gpus: Sequence[Gpu], machine: Machine, *, whole_machine: bool = False) -> dict[str, str]:
    """Return the masks that show exactly `gpus`. The caller must unset the others, since a stale one filters twice.

    They are for a process that reaches the same GPUs as this one, or with `whole_machine`, every GPU.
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
    """Return the GPUs that HIP or CUDA shows a process with these masks. An entry that names none ends its list."""
    layers = (ROCR, HIP if HIP in held else CUDA) if machine.vendor == "amd" else (CUDA,)
    gpus = list(machine.reachable)
    for value in (held[name] for name in layers if name in held):
        known = {name: gpu for at, gpu in enumerate(gpus) for name in (str(at), gpu.uuid) if name}
        gpus = [known[word] for word in itertools.takewhile(known.__contains__, dict.fromkeys(value.split(",")))]
    return gpus


def uuids(gpus: Sequence[Gpu]) -> list[str]:
    """Return the UUIDs of NVIDIA GPUs, or refuse if one is unknown."""
    if unnamed := [gpu for gpu in gpus if not gpu.uuid]:
        raise Refusal(
            f"the driver gives no UUID for {listing(unnamed)}, and NVIDIA's indices are not reliable.",
            "Put nvidia-smi on PATH, or install aicrun[nvidia].",
        )
    return [gpu.uuid for gpu in gpus]


def _uuids_select(gpus: Sequence[Gpu], view: Sequence[Gpu], *, unseen: bool) -> bool:
    """Return whether ROCr can select these by UUID. It cannot if two share one, as partitions do on old drivers."""
    seen = [gpu.uuid for gpu in view]
    return bool(gpus) and all(g.uuid and seen.count(g.uuid) == 1 and not (unseen and g.partitioned) for g in gpus)


def _ordinal(gpu: Gpu) -> int:
    if gpu.ordinal is None:
        raise Refusal(f"the driver hides {gpu.name} from this process, so no mask can name it.")
    return gpu.ordinal


class Usage(NamedTuple):
    """What a command does with masks, as far as its scripts show."""

    runs_python: bool = False
    named: tuple[str, ...] = ()
    assigned: tuple[str, ...] = ()
    needs_hip: str = ""  # why, in words that follow "the command"
    # These two decide only how the values are written.
    drops_rocr: bool = False
    computes: bool = False

    @staticmethod
    def of(text: str, *, runs_python: bool = False) -> "Usage":
        """Read the text of a command and its scripts, which must be free of comments."""
        needs_hip = _RAY if runs_python and re.search(_USES_RAY, text) else ""
        if not any(name in text for name in MASKS):
            return Usage(runs_python, needs_hip=needs_hip)
        if not re.search(_FAILS_ON_UNSET, text):
            text = re.sub(_LOGS_HIP, "", text)
        named = tuple(name for name in MASKS if name in text)
        assigned = tuple(name for name in named if re.search(_SETS.format(name), text))
        if CUDA in assigned and HIP not in assigned:
            needs_hip = ""
        elif not needs_hip and re.search(_READS_HIP, text):
            needs_hip = f"reads {HIP}"
        # A container would take a host's number for a position among its own GPUs.
        computes = ROCR in named and re.search(_ARITHMETIC, text) and not re.search(r"\b(docker|podman)\b", text)
        return Usage(runs_python, named, assigned, needs_hip, bool(re.search(_DROPS_ROCR, text)), bool(computes))


class Masking(NamedTuple):
    """The masks that an exec has exported, and why."""

    usage: Usage = Usage()
    values: dict[str, str] | None = None
    reason: str = ""

    @property
    def spares_hip(self) -> bool:
        """Whether the command's containers, like the command, go without HIP's mask."""
        return self.values is not None and HIP not in self.values


def chosen(setting: str, usage: Usage, gpu_count: int) -> tuple[set[str], str]:
    """Return the names of the masks to export on AMD, and the reason. The caller adds ROCr's where it must."""
    if setting != "auto":
        return {_BY_WORD[word] for word in setting.split(",") if word != "none"}, f"the setting `masks` is {setting}"
    # Installed modules count on CUDA's mask. But vLLM rejects it once Ray has narrowed HIP's for a worker.
    names = {*usage.named, *([CUDA] if usage.runs_python and usage.needs_hip != _RAY else [])}
    if usage.needs_hip:
        return names | {ROCR, HIP}, f"the command {usage.needs_hip}"
    if CUDA in usage.named:
        why = f"names {CUDA}, which HIP's mask would override"
    elif ROCR in usage.assigned:
        why = f"sets {ROCR}, and PyTorch rejects a longer HIP mask"
    elif usage.runs_python and gpu_count > 1:
        why = f"may run Python, which can choose among its GPUs by {CUDA}"
    else:
        return names | {ROCR, HIP}, "this is the default"
    # Beside ROCr's mask and without HIP's, Ray does not start, and PyTorch's count of GPUs ignores CUDA's.
    return (names | ({CUDA} if usage.runs_python else {ROCR, CUDA})) - {HIP}, f"the command {why}"
