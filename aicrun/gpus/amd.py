"""AMD GPUs, from the KFD topology. /dev/dri cannot be counted: it has nodes for unused partition slots."""

import os
import re

from aicrun import text
from aicrun.errors import Refusal
from aicrun.gpus.model import Gpu, Machine
from aicrun.probe import Probe

NODES = "/sys/class/kfd/kfd/topology/nodes"


def inventory(probe: Probe) -> Machine:
    gpus: list[Gpu] = []
    hidden = 0
    for node in sorted(int(name) for name in probe.names(NODES) if text.is_number(name)):
        try:
            properties = parse_properties(probe.read(f"{NODES}/{node}/properties"))
        except PermissionError:  # the driver refuses only GPUs, and only those that a device cgroup denies
            hidden += 1
            continue
        except OSError as error:
            raise Refusal(f"cannot read {NODES}/{node}/properties: {error.strerror}.") from None
        if "simd_count" not in properties or (properties["simd_count"] and "drm_render_minor" not in properties):
            raise Refusal(f"{NODES}/{node}/properties is incomplete, so the GPUs cannot be numbered.")
        if properties["simd_count"]:
            gpus.append(_describe(probe, node, len(gpus) + hidden, properties))
    return Machine("amd", tuple(gpus), hidden)


def parse_properties(source: str) -> dict[str, int]:
    return {key: int(value) for key, value in re.findall(r"(?m)^(\w+) ([0-9]{1,20})$", source)}


def _describe(probe: Probe, node: int, ordinal: int, properties: dict[str, int]) -> Gpu:
    name = f"renderD{properties['drm_render_minor']}"
    location, version = properties.get("location_id", 0), properties.get("gfx_target_version", 0)
    slot = f"{properties.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}"
    pci = f"{slot}.{location & 7}"
    # Later partitions are platform devices, and their function digit is the partition's number.
    is_pci_device = probe.exists(f"/sys/bus/pci/devices/{pci}/drm/{name}")
    card_pci = pci if is_pci_device else f"{slot}.0"
    mode = probe.read_or(f"/sys/bus/pci/devices/{card_pci}/current_compute_partition").strip()
    cards = [entry for entry in probe.names(f"/sys/class/drm/{name}/device/drm") if entry.startswith("card")]
    kfd_id = probe.read_or(f"{NODES}/{node}/gpu_id").strip()
    return Gpu(
        device=f"/dev/dri/{name}",
        ordinal=ordinal,
        pci=pci,
        card_pci=card_pci,
        card=os.path.join("/dev/dri", cards[0]) if cards else "",
        uuid=f"GPU-{unique:016x}" if (unique := properties.get("unique_id")) else "",
        model=f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}",
        kfd_node=node,
        kfd_id=int(kfd_id) if text.is_number(kfd_id) else None,
        partitioned=card_pci != pci or (mode.endswith("PX") and mode != "SPX"),
        access=probe.access(f"/dev/dri/{name}"),
    )
