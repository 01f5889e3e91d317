"""SPUR's configuration: where the controller is, and the table behind its GPU ids."""

import json
import os
from typing import Any

from aicrun.gpus.model import Gpu, Machine
from aicrun.probe import Probe
from aicrun.schedulers import hostlist
from aicrun.schedulers.base import Unmappable
from aicrun.settings import parse_toml

_PORT = "6817"


def _section(probe: Probe, name: str) -> dict[str, Any]:
    path = probe.var("SPUR_CONF") or "/etc/spur/spur.conf"

    def read() -> Any:  # only this section enters a snapshot: the file also holds keys
        found = parse_toml(Probe().read_or(path), path).get(name, {})
        return {
            key: found[key] for key in ("hosts", "listen_addr", "auto_detect", "cdi_spec_dirs", "gres") if key in found
        }

    return dict(probe.ask(f"section {name} of {path}", read))


def controllers(probe: Probe, setting: str) -> list[str]:
    """As host:port. There is no default: whatever listens on this node need not be the job's controller."""
    if setting:
        found = [entry.strip().rpartition("://")[2].rstrip("/") for entry in setting.split(",") if entry.strip()]
        return [entry if entry.rpartition(":")[2].isdigit() else f"{entry}:{_PORT}" for entry in found]
    section = _section(probe, "controller")
    port = str(section.get("listen_addr", f":{_PORT}")).rpartition(":")[2]
    return [f"{host}:{port}" for host in section.get("hosts", [])]


def device_table(probe: Probe, machine: Machine) -> list[Gpu]:
    """By id: devices from CDI files, or else detected ones, in PCI order; then the configured ones."""
    section = _section(probe, "devices")
    described = _cdi_devices(probe, ["/etc/cdi", "/var/run/cdi", *section.get("cdi_spec_dirs", [])])
    if described is not None:
        entries = [paths for _, paths in sorted(described)]
    elif section.get("auto_detect", True):
        gpus = machine.by_pci()
        if gpus is None or len({gpu.pci for gpu in gpus}) < len(gpus):
            raise Unmappable("SPUR orders GPUs by PCI address, and some addresses are hidden or equal.")
        entries = [[gpu.device] for gpu in gpus]
    else:
        entries = []
    for entry in section.get("gres", []):
        if entry.get("name") == "gpu":
            entries += [[file] for file in hostlist.expand(entry.get("file", ""))]
            entries += filter(None, [hostlist.expand(entry.get("multiple_files", ""))])

    table: list[Gpu] = []
    for paths in entries:
        found = {gpu for path in paths if (gpu := machine.by_node(path))}
        if len(found) != 1 or found & set(table):
            raise Unmappable(f"SPUR's entry for {' '.join(paths)} is not exactly one GPU of its own.")
        table += found
    return table


def _cdi_devices(probe: Probe, folders: list[str]) -> list[tuple[tuple[bool, str], list[str]]] | None:
    """GPUs with SPUR's sort key. Any device in any file, of any kind, turns detection off."""
    found, described = [], False
    for path in (os.path.join(folder, name) for folder in folders for name in probe.names(folder)):
        if path.endswith((".yaml", ".yml")):
            raise Unmappable(f"{path} changes SPUR's numbering, and aicrun reads only JSON CDI files.")
        if not path.endswith(".json"):
            continue
        try:
            spec = json.loads(probe.read(path))
            described = described or bool(spec["devices"])
            if not spec["kind"].endswith("/gpu"):
                continue
            for device in spec["devices"]:
                nodes = [node.get("hostPath") or node["path"] for node in device["containerEdits"]["deviceNodes"]]
                address = device.get("annotations", {}).get("spur.amd.com/pci-bdf")
                found.append(((address is None, address or nodes[0]), nodes))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise Unmappable(f"{path} changes SPUR's numbering, and cannot be read: {error!r}.") from None
    if len({key for key, _ in found}) < len(found):
        raise Unmappable("two CDI devices sort alike, and SPUR's order for them is arbitrary.")
    return found if described else None
