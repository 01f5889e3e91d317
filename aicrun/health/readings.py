"""The state of some GPUs, now. What cannot be read stays None: unknown is neither healthy nor broken."""

import errno
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from aicrun import text
from aicrun.gpus import libraries
from aicrun.gpus.model import Gpu
from aicrun.probe import Probe

_PROCESSES = "/sys/class/kfd/kfd/proc"


class Reading(NamedTuple):
    gpu: Gpu
    open_error: str = ""
    used_mib: int | None = None  # of the whole card, even for a partition
    total_mib: int | None = None
    processes: dict[int, int] | None = None  # host pid -> MiB on this very GPU
    uncorrectable: int | None = None
    bad_pages: int | None = None  # found bad, and still in use
    compute_mode: str | None = None
    doubtful_pages: int | None = None  # amdgpu says that it could not retire them, which older drivers say wrongly
    remap_pending: bool | None = None
    remap_failed: bool | None = None


def read(gpus: Sequence[Gpu], vendor: str) -> list[Reading]:
    if not gpus:
        return []
    found = _nvidia(gpus) if vendor == "nvidia" else _amd(gpus)
    return [reading._replace(open_error=_open_error(reading.gpu)) for reading in found]


def amd_pids() -> list[int]:
    """Return the host pids of the processes that have opened AMD's driver."""
    return [int(pid) for pid in Probe().names(_PROCESSES) if text.is_number(pid)]


def amd_gpus_of(pid: int) -> set[int]:
    """Return the KFD ids of the GPUs on which a process has a queue, or 1 MiB of memory or more.

    Listing the GPUs leaves neither. ROCr makes queues on first use, and takes memory in blocks of 2 MiB.
    """
    probe, folder = Probe(), f"{_PROCESSES}/{pid}"
    ids = [probe.read_or(f"{folder}/queues/{queue}/gpuid").strip() for queue in probe.names(f"{folder}/queues")]
    ids += [name[5:] for name in probe.names(folder) if name.startswith("vram_") and _mib(f"{folder}/{name}")]
    return {int(word) for word in ids if text.is_number(word)}


def _mib(path: str) -> int | None:
    value = Probe().read_or(path).strip()
    return int(value) >> 20 if text.is_number(value) else None


def _open_error(gpu: Gpu) -> str:
    if gpu.fenced_off:  # a pod's runner may be denied what its Docker sidecar can open
        return ""
    try:
        os.close(os.open(gpu.device, os.O_RDWR))
    except OSError as error:
        # EACCES is about this user's groups, which a container need not share. ENXIO never reached a driver.
        if error.errno not in (errno.EACCES, errno.ENXIO):
            return error.strerror or "unknown error"
    return ""


def _amd(gpus: Sequence[Gpu]) -> list[Reading]:
    probe, pids = Probe(), amd_pids()
    found = []
    for gpu in gpus:
        card = f"/sys/bus/pci/devices/{gpu.card_pci}"
        # A process has a file for every GPU that it can reach, used or not.
        usage = {pid: used for pid in pids if (used := _mib(f"{_PROCESSES}/{pid}/vram_{gpu.kfd_id}"))}
        ras = probe.names(f"{card}/ras")
        pages = probe.read_or(f"{card}/ras/gpu_vram_bad_pages") if "gpu_vram_bad_pages" in ras else None
        found.append(
            Reading(
                gpu,
                used_mib=_mib(f"{card}/mem_info_vram_used"),
                total_mib=_mib(f"{card}/mem_info_vram_total"),
                processes=usage,
                uncorrectable=_uncorrectable(
                    {name: probe.read_or(f"{card}/ras/{name}") for name in ras if _block(name)}
                ),
                bad_pages=_pages_marked("P", pages),
                doubtful_pages=_pages_marked("F", pages),
            )
        )
    if any(None in (reading.used_mib, reading.uncorrectable) for reading in found):
        extra = libraries.ask("amdsmi") or {}
        for at, reading in enumerate(found):
            known = extra.get(str(reading.gpu.kfd_id), {})
            found[at] = reading._replace(**{k: v for k, v in known.items() if getattr(reading, k) is None})
    return found


def _pages_marked(flag: str, pages: str | None) -> int | None:
    return None if pages is None else len(re.findall(rf"(?m): *{flag} *$", pages))


def _block(file: str) -> str:
    if file.endswith("_err_count"):
        return file.removesuffix("_err_count")
    return file.removeprefix("aca_") if file.startswith("aca_") else ""


def _uncorrectable(counters: dict[str, str]) -> int | None:
    """A block's counter may appear under two names, which must not be added up."""
    blocks: dict[str, int] = {}
    for file, content in counters.items():
        if count := re.search(r"(?m)^ue: *([0-9]{1,20})", content):
            blocks[_block(file)] = max(blocks.get(_block(file), 0), int(count[1]))
    return sum(blocks.values()) if blocks else None


def _nvidia(gpus: Sequence[Gpu]) -> list[Reading]:
    from aicrun.gpus import nvidia

    known = nvidia.statuses(Probe())
    statuses = [known.get(gpu.pci, nvidia.Status()) for gpu in gpus]
    return [
        Reading(
            gpu,
            used_mib=status.used_mib,
            total_mib=status.total_mib,
            processes={int(pid): used for pid, used in (status.processes or {}).items() if text.is_number(pid)},
            uncorrectable=status.uncorrectable,
            bad_pages=None if status.pages_pending is None else int(status.pages_pending),
            compute_mode=status.compute_mode,
            remap_pending=status.remap_pending,
            remap_failed=status.remap_failed,
        )
        for gpu, status in zip(gpus, statuses, strict=True)
    ]
