"""Mapping Slurm's IDX to devices, and reading which of them a job holds.

An IDX is a position in the list that slurmd builds from gres.conf. It is not the number in a device's name, and not the
order in which ROCr counts.
"""

import os
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from aicrun.errors import describe
from aicrun.gpus.model import Machine
from aicrun.probe import Probe
from aicrun.schedulers import hostlist
from aicrun.schedulers.base import Unmappable
from aicrun.schedulers.slurm import site

_ITEMS = re.compile(r"(?:[^,(]|\([^()]*\))+")
_DETECTORS = {"amd": ("rsmi", "full"), "nvidia": ("nvml", "nvidia", "full")}


class Device(NamedTuple):
    """One GPU in gres.conf."""

    type: str
    files: tuple[str, ...]


class NodeConfig(NamedTuple):
    """What gres.conf says of one node."""

    autodetect: str
    devices: list[Device]


def held(gres: str) -> list[int]:
    """Return the IDX in a job's GRES, such as `gpu:a100:2(IDX:0,3),gpu:h100:1(IDX:5)`."""
    found: set[int] = set()
    for item in _ITEMS.findall(gres):
        if re.match(r"gpu\b(?![\w-])", item):
            if ranges := re.search(r"\(IDX:([^)]*)\)", item):
                found.update(hostlist.indices(ranges[1].replace("N/A", "")))
            elif not re.search(r":0\)?$", item):
                raise Unmappable(f"Slurm counts GPUs ({item}) but names none: gres.conf has no File= for them.")
    return sorted(found)


def is_shared(gres: str) -> bool:
    """Return whether a job's GRES holds shards or MPS, which are parts of a GPU."""
    return any(re.match(r"(shard|mps)[:(]", item) for item in _ITEMS.findall(gres))


def configured(gres: str) -> list[tuple[str, int]]:
    """Return the types and counts in a node's `Gres=`, in order."""
    found = (re.fullmatch(r"gpu(?::([^:(]+))?:([0-9]{1,9})(?:\(.*\))?", item) for item in _ITEMS.findall(gres))
    return [((match[1] or "").lower(), int(match[2])) for match in found if match]


def node_config(lines: Iterable[dict[str, str]], node: str) -> NodeConfig:
    """Return a node's part of gres.conf. As in slurmd, the lines for every node come before those that name it."""
    general: list[dict[str, str]] = []
    specific: list[dict[str, str]] = []
    for line in lines:
        if "nodename" not in line:
            general.append(line)
        elif node in hostlist.expand(line["nodename"]):
            specific.append(line)
    autodetect, devices = "off", []
    for line in general + specific:
        autodetect = line.get("autodetect", autodetect).lower()
        if line.get("name", "").lower() == "gpu":
            kind = line.get("type", "").lower()
            if files := line.get("multiplefiles"):
                devices.append(Device(kind, tuple(hostlist.expand(files))))
            devices += [Device(kind, (file,)) for file in hostlist.expand(line.get("file") or line.get("files", ""))]
    return NodeConfig("" if autodetect == "off" else autodetect, devices)


def in_order(config: NodeConfig, machine: Machine, node_gres: Callable[[], str]) -> list[Device]:
    """Return the node's GPUs by IDX. `node_gres` asks the controller, so it is called only where it matters."""
    if config.autodetect in _DETECTORS[machine.vendor]:
        return _detected(config, machine, sum(count for _, count in configured(node_gres())))
    if not config.devices:
        raise Unmappable("it names no GPU of this node.")
    listed = _listed(config, node_gres)
    # Another vendor's plugin finds nothing. If its library loads all the same, slurmd sorts the files by name.
    if config.autodetect and listed != _by_name(listed):
        raise _ambiguous(config)
    return listed


def _listed(config: NodeConfig, node_gres: Callable[[], str]) -> list[Device]:
    """Return the listed GPUs in slurmd's order. Several types are sorted as in the node's `Gres=`."""
    if len({device.type for device in config.devices}) < 2:
        return config.devices
    ordered: list[Device] = []
    for kind, count in configured(node_gres()):
        ordered += [d for d in config.devices if kind in ("", d.type) and d not in ordered][:count]
    if not ordered:
        raise Unmappable("none of its types is in the node's Gres=.")
    return ordered


def _detected(config: NodeConfig, machine: Machine, count: int) -> list[Device]:
    """Return the detected GPUs in slurmd's order: by file name, and then by PCI address if the plugin reports that."""
    gpus = machine.by_pci()
    if gpus is None:
        raise Unmappable(f"AutoDetect={config.autodetect} orders GPUs by PCI address, and the driver hides some.")
    named = [file for device in config.devices for file in device.files]
    if named:
        gpus = [gpu for gpu in gpus if gpu.device in named]
    if len(gpus) != count:
        raise Unmappable(f"AutoDetect={config.autodetect} finds {len(gpus)} GPUs, but the node is set up with {count}.")
    by_pci = [Device("", (gpu.device,)) for gpu in gpus]
    if config.autodetect == "nvidia":
        return _by_name(by_pci)
    if config.autodetect == "full":
        # It takes the first plugin that works. Without nvml that is nvidia; without rsmi only File= lines are left.
        if machine.vendor == "nvidia" and by_pci != _by_name(by_pci):
            raise _ambiguous(config)
        found = [gpu.device for gpu in gpus]
        if machine.vendor == "amd" and named and [file for file in named if file in found] != found:
            raise _ambiguous(config)
    return by_pci


def _by_name(devices: list[Device]) -> list[Device]:
    """Sort by file name, with nvidia2 before nvidia10."""
    return sorted(devices, key=lambda device: (len(device.files[0]), device.files[0]))


def _ambiguous(config: NodeConfig) -> Unmappable:
    return Unmappable(f"the order that AutoDetect={config.autodetect} gives here depends on how Slurm was built.")


def devices(probe: Probe, machine: Machine, node: str, cluster: str, node_gres: Callable[[], str]) -> list[Device]:
    """Read gres.conf, and return the node's GPUs by IDX."""
    conf = site.slurm_conf(probe)
    if conf is None:
        raise Unmappable("slurm.conf was not found, nor gres.conf beside it. Set SLURM_CONF.")
    try:
        config = node_config(site.lines(probe, f"{os.path.dirname(conf)}/gres.conf", cluster), node)
    except OSError as error:
        raise Unmappable(f"cannot read {describe(error)}.") from None
    return in_order(config, machine, node_gres)
