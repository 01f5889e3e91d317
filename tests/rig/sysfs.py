"""sysfs.py TOPOLOGY.json DIR: describe a machine as files.

DIR/sys    the GPU parts of /sys
DIR/gpus   a line per GPU in KFD order: render minor, its card's PCI address, KFD node, gpu_id
DIR/nodes  a line per node of /dev/dri: name, minor, name under by-path

The topology gives the KFD properties. Memory banks, caches, links and all that
lies outside KFD are made up, in the driver's formats.
"""

import json
import os
import sys
from pathlib import Path

MIB, GIB = 1 << 20, 1 << 30
HEAP_SYSTEM, HEAP_VRAM = 0, 1
LINK_PCIE = 2
IDLE_VRAM = 287 * MIB  # an idle card does not report zero
DRM_SLOTS = 8  # DRM devices that an MI300-class card reserves in every partition mode
CARD_MINORS = 64
# ROCr or HIP needs these to be non-zero, so an abridged GPU node gets stand-ins.
GPU_DEFAULTS = dict(
    max_waves_per_simd=8,
    wave_front_size=64,
    lds_size_in_kb=64,
    array_count=1,
    simd_arrays_per_engine=1,
    cu_per_simd_array=1,
    simd_per_cu=2,
    max_slots_scratch_cu=32,
    max_engine_clk_fcompute=1000,
)


def write(path, value):
    """Write a sysfs file: one value, or a `key value` line for each dict item."""
    lines = [f"{k} {v}" for k, v in value.items()] if isinstance(value, dict) else [value]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def is_gpu(node):
    return bool(node["properties"].get("simd_count"))


def minor(gpu):
    return gpu["properties"]["drm_render_minor"]


def gpu_id(node):
    """Real ids are 16-bit hashes; the stand-in is only non-zero and distinct."""
    return node.get("gpu_id") or (1000 + node["node"] if is_gpu(node) else 0)


def partitionable(gpu):
    return gpu["properties"]["gfx_target_version"] // 100 in (904, 905)


def card_address(gpu):
    """KFD puts the partition number in the function bits of location_id."""
    location, domain = gpu["properties"]["location_id"], gpu["properties"].get("domain", 0)
    function = 0 if partitionable(gpu) else location & 7
    return f"{domain:04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}.{function}"


def partition_mode(gpus):
    if len(gpus) > 1 and gpus[0]["properties"].get("num_xcc") == 1:
        return "CPX"
    return {1: "SPX", 2: "DPX", 3: "TPX", 4: "QPX"}.get(len(gpus), "CPX")


def write_kfd(nodes, sysfs):
    kfd = sysfs / "devices/virtual/kfd/kfd"
    gpus = [n["node"] for n in nodes if is_gpu(n)]
    cpu = next(n["node"] for n in nodes if not is_gpu(n))
    write(kfd / "topology/generation_id", 1)
    write(kfd / "topology/system_properties", dict(platform_oem=0, platform_id=0, platform_rev=0))
    (kfd / "proc").mkdir()
    link(sysfs / "class/kfd/kfd", kfd)
    for node in nodes:
        number, gpu = node["node"], is_gpu(node)
        folder = kfd / f"topology/nodes/{number}"
        peers = [cpu] if gpu else gpus if number == cpu else []  # all hang off the first CPU node
        counts = dict(mem_banks_count=1, caches_count=1, io_links_count=len(peers), p2p_links_count=0)
        missing = {k: v for k, v in GPU_DEFAULTS.items() if gpu and k not in node["properties"]}
        write(folder / "gpu_id", gpu_id(node))
        write(folder / "name", node.get("name") or ("ip discovery" if gpu else ""))
        write(folder / "properties", {**node["properties"], **missing, **counts})
        heap, size = (HEAP_VRAM, node["vram_bytes"]) if gpu else (HEAP_SYSTEM, 64 * GIB)
        write(
            folder / "mem_banks/0/properties",
            dict(heap_type=heap, size_in_bytes=size, flags=0, width=64, mem_clk_max=1600),
        )
        # With one cache listed, ROCr does not look for this machine's NUMA nodes.
        write(folder / "caches/0/properties", dict(level=1, size=16, cache_line_size=64, type=9 if gpu else 5))
        for index, peer in enumerate(peers):
            write(
                folder / f"io_links/{index}/properties",
                dict(type=LINK_PCIE, node_from=number, node_to=peer, weight=20, flags=1),
            )


def write_pci(address, gpus, sysfs):
    """One card. Its health files describe the whole card, whatever the partition mode."""
    device = sysfs / f"devices/pci{address[:7]}/{address}"
    driver = sysfs / "bus/pci/drivers/amdgpu"
    properties = gpus[0]["properties"]
    files = {
        "vendor": "0x1002",
        "class": "0x120000",  # gloo reads this of every PCI device
        "device": f"0x{properties.get('device_id', 0):04x}",
        "numa_node": -1,
        "uevent": f"DRIVER=amdgpu\nPCI_SLOT_NAME={address}",
        "mem_info_vram_total": sum(gpu["vram_bytes"] for gpu in gpus),
        "mem_info_vram_used": IDLE_VRAM,
        "gpu_busy_percent": 0,
        "ras/umc_err_count": "ue: 0\nce: 0\nde: 0",
        "current_compute_partition": partition_mode(gpus),
    }
    if properties.get("unique_id"):
        files["unique_id"] = f"{properties['unique_id']:016x}"
    for name, value in files.items():
        write(device / name, value)
    link(sysfs / "bus/pci/devices" / address, device)
    link(driver / address, device)
    link(device / "driver", driver)
    return device


def card_number(render):
    return render - 127  # card0 is left to a BMC, so N is not minor - 128


def write_drm(device, bus, render, sysfs):
    """A device's render and card nodes. Yields their lines for DIR/nodes."""
    card = card_number(render)
    for name, number, kind in (f"renderD{render}", render, "render"), (f"card{card}", card, "card"):
        folder = device / "drm" / name
        write(folder / "dev", f"226:{number}")
        link(folder / "device", device)
        link(sysfs / "class/drm" / name, folder)
        yield f"{name} {number} {bus}-{device.name}-{kind}"


def write_cards(cards, sysfs):
    """The first partition is the PCI device; the other slots are platform devices, used or not."""
    used = {minor(gpu) for gpus in cards.values() for gpu in gpus}
    for index, (address, gpus) in enumerate(cards.items()):
        first, *others = own = sorted(map(minor, gpus))
        yield from write_drm(write_pci(address, gpus, sysfs), "pci", first, sysfs)
        if partitionable(gpus[0]):
            slots = range(own[-1] + 1, first + DRM_SLOTS)
            others += [m for m in slots if m not in used and card_number(m) < CARD_MINORS]
        for slot, render in enumerate(others):
            device = sysfs / f"devices/platform/amdgpu_xcp_{index * (DRM_SLOTS - 1) + slot}"
            link(sysfs / "bus/platform/devices" / device.name, device)
            yield from write_drm(device, "platform", render, sysfs)


def main(topology, out):
    nodes = json.loads(topology.read_text())["nodes"]
    gpus = [node for node in nodes if is_gpu(node)]
    if not 0 < len(gpus) < len(nodes) or [n["node"] for n in nodes] != list(range(len(nodes))):
        raise ValueError("need a whole machine: a CPU node, a GPU, and nodes numbered from 0")
    cards = {}
    for gpu in gpus:
        cards.setdefault(card_address(gpu), []).append(gpu)
    partitions = max(map(len, cards.values()))
    for gpu in gpus:
        made_up = 192 * GIB // partitions if partitionable(gpu) else 64 * GIB
        gpu["vram_bytes"] = gpu.get("vram_bytes") or made_up
    write_kfd(nodes, out / "sys")
    write(out / "nodes", "\n".join(write_cards(cards, out / "sys")))
    write(out / "gpus", "\n".join(f"{minor(g)} {card_address(g)} {g['node']} {gpu_id(g)}" for g in gpus))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        main(Path(sys.argv[1]), Path(sys.argv[2]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"rig: {sys.argv[1]}: {type(error).__name__}: {error}")
