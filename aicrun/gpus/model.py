"""The values that describe a machine's GPUs.

A GPU is identified by its device node, and its numbers are only attributes.
"""

from collections.abc import Iterable
from typing import NamedTuple

KFD = "/dev/kfd"


class Gpu(NamedTuple):
    """One GPU, as this process sees it."""

    device: str  # /dev/dri/renderD130 or /dev/nvidia2
    ordinal: int | None = None  # as a runtime counts it that sees the whole machine
    pci: str = ""  # a partition's number is in the function digit
    card_pci: str = ""
    card: str = ""  # /dev/dri/cardN
    uuid: str = ""
    model: str = ""
    kfd_node: int | None = None
    kfd_id: int | None = None
    partitioned: bool = False  # for NVIDIA: MIG is on
    access: str = "ok"  # or the error that opening it gives this process

    @property
    def name(self) -> str:
        return self.device.rpartition("/")[2]

    @property
    def fenced_off(self) -> bool:
        """Whether a device cgroup denies it or a mount hides it. Runtimes skip such a GPU."""
        return self.access in ("EPERM", "ENOENT")


class Machine(NamedTuple):
    """The GPUs of one vendor on this host."""

    vendor: str  # amd or nvidia
    gpus: tuple[Gpu, ...] = ()  # in the runtime's order
    hidden: int = 0  # further GPUs, about which the driver tells this process nothing

    @property
    def total(self) -> int:
        return len(self.gpus) + self.hidden

    @property
    def reachable(self) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.gpus if not gpu.fenced_off)

    @property
    def is_confined(self) -> bool:
        """Whether the kernel keeps this process from some of the GPUs."""
        return len(self.reachable) < self.total

    def by_node(self, path: str) -> Gpu | None:
        """Return the GPU that has this render, card or NVIDIA device node."""
        return next((gpu for gpu in self.gpus if path and path in (gpu.device, gpu.card)), None)

    def by_pci(self) -> list[Gpu] | None:
        """Return the GPUs in the order of the SMI tools, CDI and SPUR, or None if hidden GPUs make that unknowable."""
        return None if self.hidden else sorted(self.gpus, key=lambda gpu: gpu.pci)


def listing(gpus: Iterable[Gpu]) -> str:
    """Return the GPUs' names for a message, or "none"."""
    return " ".join(gpu.name for gpu in gpus) or "none"
