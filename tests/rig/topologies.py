"""Machines for the tests, generated from the traits that make real ones hard."""

import json
import os
from pathlib import Path

CAPTURES = Path(os.environ.get("AICRUN_TEST_SHARED") or Path(__file__).parents[3] / "shared")


def machine(buses, *, domains=None, partitions=1, stride=1, base=128, missing=0, unique=True):
    """Cards on these PCI buses, in KFD order. A card's partitions share its unique_id, as on older drivers."""
    nodes = [{"properties": {"cpu_cores_count": 16, "simd_count": 0, "drm_render_minor": 0}} for _ in range(2)]
    for card, bus in enumerate(buses):
        for partition in range(partitions):
            properties = {
                "cpu_cores_count": 0,
                "simd_count": 416 // partitions,
                "gfx_target_version": 90402 if stride > 1 else 90010,
                "vendor_id": 0x1002,
                "device_id": 0x74A1 if stride > 1 else 0x740F,
                "location_id": bus << 8 | partition,
                "domain": domains[card] if domains else 0,
                "drm_render_minor": base + card * stride + partition,
                "unique_id": (0x0A1C0000 + card + 1) * 0x10000001 % (1 << 63) * unique,
                "num_xcc": 1,
            }
            nodes.append({"properties": properties})
    return {"nodes": [{"node": number, **node} for number, node in enumerate(nodes[: len(nodes) - missing])]}


GENERATED = {
    # PCI order is 130 131 129 128 134 135 133 132: no two numberings agree.
    "shuffled": machine([0x70, 0x50, 0x10, 0x30, 0xF0, 0xD0, 0x90, 0xB0]),
    # 63 GPUs with 8 ids between them, and node numbers that sort wrongly as text.
    "partitioned": machine([0x25, 0x05, 0x65, 0x45, 0xA5, 0x85, 0xE5, 0xC5], partitions=8, stride=8, missing=1),
    # Two PCI domains with the same buses, and render nodes that belong to no GPU.
    "gaps": machine([0x80, 0x0A, 0x80, 0x0A], domains=[1, 1, 0, 0], partitions=4, stride=8),
    "no-ids": machine([0x40, 0x20, 0x60, 0x10], base=129, unique=False),
}


def captured():
    """Real machines, where a copy lies beside the checkout."""
    return {path.stem: path for path in sorted(CAPTURES.glob("topologies/*.json"))}


def load(name):
    if name == "in-order":  # the one kind of machine on which SPUR's own masks are right
        return machine(range(0x10, 0x90, 0x10))
    return GENERATED.get(name) or json.loads(captured()[name].read_text())


def render_nodes(name, order="kfd"):
    """Worked out here from the topology, and not by the code under test."""
    gpus = [node["properties"] for node in load(name)["nodes"] if node["properties"].get("simd_count")]
    if order == "pci":
        gpus.sort(key=lambda gpu: (gpu.get("domain", 0), gpu["location_id"]))
    return [f"renderD{gpu['drm_render_minor']}" for gpu in gpus]
