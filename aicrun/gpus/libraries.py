"""Asking the optional vendor libraries. They can print, raise oddly, hang or exit, so they run in a child."""

import json
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from typing import Any

from aicrun import programs, trace
from aicrun.errors import AicrunError

Answer = dict[str, dict[str, Any]]


def ask(library: str) -> Answer | None:
    """Return what the library says of each GPU, or None if it is missing or does not work."""
    if PathFinder.find_spec(library) is None:
        return None
    with trace.ignoring(AicrunError, ValueError):
        reply = programs.call(programs.myself("_library", library), timeout=20)
        if reply.code == 0:
            answer: Answer = json.loads(reply.out.rpartition("\n\0")[2].partition("\n")[0])
            return answer
    return None


def serve(library: str) -> int:
    """Print the library's answer as JSON. This is the child's side of `ask`."""
    answer = dict({"amdsmi": _amdsmi, "pynvml": _nvml}[library]())
    print("\n\0" + json.dumps(answer), flush=True)  # the marker sets it apart from the library's chatter
    return 0


def _gather(**queries: Callable[[], Any]) -> dict[str, Any]:
    """Return the results of the queries that work. Each fails by itself on hardware that lacks the feature."""
    found = {}
    for name, query in queries.items():
        with trace.ignoring(Exception):
            found[name] = query()
    return found


def _amdsmi() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each GPU's state by KFD gpu_id. Before ROCm 6.4.1 the library gave partitions their card's render node."""
    import amdsmi

    def read(gpu: Any) -> dict[str, Any]:
        return _gather(
            used_mib=lambda: int(amdsmi.amdsmi_get_gpu_vram_usage(gpu)["vram_used"]),
            total_mib=lambda: int(amdsmi.amdsmi_get_gpu_vram_usage(gpu)["vram_total"]),
            uncorrectable=lambda: int(amdsmi.amdsmi_get_gpu_total_ecc_count(gpu)["uncorrectable_count"]),
        )

    amdsmi.amdsmi_init()
    for gpu in amdsmi.amdsmi_get_processor_handles():
        yield str(amdsmi.amdsmi_get_gpu_kfd_info(gpu)["kfd_id"]), read(gpu)


def _nvml() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each GPU's state by PCI address."""
    import pynvml as nvml

    def read(gpu: Any) -> dict[str, Any]:
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        modes = {nvml.NVML_COMPUTEMODE_DEFAULT: "default", nvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited"}
        return _gather(
            uuid=lambda: nvml.nvmlDeviceGetUUID(gpu),
            used_mib=lambda: nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2).used >> 20,
            total_mib=lambda: nvml.nvmlDeviceGetMemoryInfo(gpu).total >> 20,
            compute_mode=lambda: modes.get(nvml.nvmlDeviceGetComputeMode(gpu), "exclusive"),
            uncorrectable=lambda: nvml.nvmlDeviceGetTotalEccErrors(gpu, *kind),
            pages_pending=lambda: bool(nvml.nvmlDeviceGetRetiredPagesPendingStatus(gpu)),
            remap_pending=lambda: bool(nvml.nvmlDeviceGetRemappedRows(gpu)[2]),
            remap_failed=lambda: bool(nvml.nvmlDeviceGetRemappedRows(gpu)[3]),
            processes=lambda: {
                str(p.pid): (p.usedGpuMemory or 0) >> 20 for p in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            },
        )

    nvml.nvmlInit()
    for index in range(nvml.nvmlDeviceGetCount()):
        with trace.ignoring(nvml.NVMLError):  # a device cgroup denies this one
            gpu = nvml.nvmlDeviceGetHandleByIndex(index)
            yield nvml.nvmlDeviceGetPciInfo(gpu).busId, read(gpu)
