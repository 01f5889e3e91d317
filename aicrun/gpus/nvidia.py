"""NVIDIA GPUs, from /proc/driver/nvidia. NVML or nvidia-smi is asked only for what that leaves out."""

import re
from typing import NamedTuple

from aicrun import text
from aicrun.errors import AicrunError
from aicrun.gpus import libraries
from aicrun.gpus.model import Gpu, Machine
from aicrun.probe import Probe

DRIVER = "/proc/driver/nvidia"
_QUERY = "pci.bus_id,uuid,memory.used,memory.total,compute_mode,ecc.errors.uncorrected.volatile.total"
_QUERY += ",retired_pages.pending"
_REMAP_QUERY = "gpu_uuid,remapped_rows.pending,remapped_rows.failure"
_FLAGS = {"Yes": True, "No": False, "1": True, "0": False}  # the spelling depends on the query and the driver


class Status(NamedTuple):
    """One GPU as the vendor's tools see it. None is unknown."""

    uuid: str = ""
    used_mib: int | None = None
    total_mib: int | None = None
    compute_mode: str | None = None  # default, exclusive or prohibited
    uncorrectable: int | None = None
    pages_pending: bool | None = None
    processes: dict[str, int] | None = None  # pid -> MiB
    remap_pending: bool | None = None  # from Ampere on, rows are remapped where pages were retired
    remap_failed: bool | None = None


def inventory(probe: Probe) -> Machine:
    gpus: list[Gpu] = []
    for pci in probe.names(f"{DRIVER}/gpus"):
        source = probe.read_or(f"{DRIVER}/gpus/{pci}/information")
        facts = dict(re.findall(r"(?m)^([\w ]+):[ \t]*(.*?)[ \t]*$", source))
        minor, uuid = facts.get("Device Minor", ""), facts.get("GPU UUID", "")
        if facts.get("GPU Excluded") == "Yes" or not text.is_number(minor):
            continue
        gpus.append(
            Gpu(
                device=f"/dev/nvidia{minor}",
                ordinal=len(gpus),
                pci=pci,
                card_pci=pci,
                uuid=uuid if re.fullmatch(r"GPU-[0-9a-f-]+", uuid) else "",  # question marks until first use
                model=facts.get("Model", ""),
                partitioned=any(n.startswith("gi") for n in probe.names(f"{DRIVER}/capabilities/gpu{minor}/mig")),
                access=probe.access(f"/dev/nvidia{minor}"),
            )
        )
    if any(not gpu.uuid and not gpu.fenced_off for gpu in gpus):
        known = statuses(probe)
        gpus = [gpu._replace(uuid=gpu.uuid or known.get(gpu.pci, Status()).uuid) for gpu in gpus]
    return Machine("nvidia", tuple(gpus))


def statuses(probe: Probe) -> dict[str, Status]:
    """By PCI address."""
    if answer := probe.ask("library nvml", lambda: libraries.ask("pynvml")):
        return {_short_address(pci): Status(**status) for pci, status in answer.items()}
    rows = _smi(probe, f"--query-gpu={_QUERY}")
    users = _smi(probe, "--query-compute-apps=gpu_uuid,pid,used_memory") if rows else None
    # A query of its own: a driver that lacks one field rejects the whole query.
    remaps = _smi(probe, f"--query-remapped-rows={_REMAP_QUERY}") if rows else None
    remapping = {row[0]: row[1:] for row in remaps or () if len(row) == 3}
    found = {}
    for pci, uuid, used, total, mode, errors, pending in (row for row in rows or () if len(row) == 7):
        processes = {row[1]: _number(row[2]) or 0 for row in users or () if len(row) == 3 and row[0] == uuid}
        remap_pending, remap_failed = remapping.get(uuid, ("", ""))
        found[_short_address(pci)] = Status(
            uuid=uuid,
            used_mib=_number(used),
            total_mib=_number(total),
            compute_mode=None if "N/A" in mode else mode.lower().partition("_")[0],
            uncorrectable=_number(errors),
            pages_pending=_FLAGS.get(pending),
            processes=None if users is None else processes,
            remap_pending=_FLAGS.get(remap_pending),
            remap_failed=_FLAGS.get(remap_failed),
        )
    return found


def _smi(probe: Probe, query: str) -> list[list[str]] | None:
    try:
        reply = probe.call(["nvidia-smi", query, "--format=csv,noheader,nounits"], timeout=20)
    except AicrunError:
        return None
    return None if reply.code else [[cell.strip() for cell in line.split(",")] for line in reply.out.splitlines()]


def _number(cell: str) -> int | None:
    return int(cell) if text.is_number(cell) else None


def _short_address(pci: str) -> str:
    """The tools print eight digits of domain, the kernel four."""
    return pci.lower()[-12:]
