"""The machine's GPUs, of one vendor."""

from aicrun.gpus import amd
from aicrun.gpus.model import Machine
from aicrun.probe import Probe


def inventory(probe: Probe, vendor: str = "auto") -> Machine:
    """Where there are two vendors, the smaller one is a display or an integrated GPU; a tie goes to NVIDIA."""
    found = amd.inventory(probe) if vendor != "nvidia" else Machine("nvidia")
    if vendor != "amd" and probe.exists("/proc/driver/nvidia/gpus"):
        from aicrun.gpus import nvidia

        return max(nvidia.inventory(probe), found, key=lambda machine: machine.total)
    return found
