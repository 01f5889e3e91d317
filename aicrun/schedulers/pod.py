"""A Kubernetes runner pod. Its Docker daemon sees every GPU, so the pod's share must come from elsewhere."""

import re

from aicrun.errors import Refusal
from aicrun.gpus.masks import CUDA, HIP, NONE, ROCR
from aicrun.gpus.model import Gpu, Machine, listing
from aicrun.schedulers.base import Allocation
from aicrun.schedulers.local import Local

DEVICES_FILE = "gha-render-devices"
ISOLATION_FILE = "gha-gpu-isolation-settings"
_CAP_SYS_MODULE = 1 << 16


class Pod(Local):
    """Jobs are local processes; only the allocation differs."""

    name = "pod"
    uses_locks = False

    def allocation(self, machine: Machine) -> Allocation:
        evidence = [f"kernel: the pod can open {listing(machine.reachable)}"]
        ids = None
        if (source := self._read(DEVICES_FILE)) is not None:
            gpus = _named_nodes(source, machine)
            evidence.append(f"{self.settings.podinfo_dir}/{DEVICES_FILE}: {listing(gpus)}")
        elif masks := _masks(self._read(ISOLATION_FILE) or ""):
            evidence.append(f"{self.settings.podinfo_dir}/{ISOLATION_FILE}: {' '.join(map('='.join, masks.items()))}")
            gpus = _selected(masks, machine, evidence)
            ids = dict(zip((gpu.device for gpu in gpus), next(iter(masks.values())).split(","), strict=False))
        elif machine.reachable and not machine.is_confined and self._privileged():
            raise Refusal(
                "cannot tell which GPUs are ours: this pod is privileged, so all of them open.",
                f"Have the runner write {self.settings.podinfo_dir}/{DEVICES_FILE}.",
            )
        else:
            gpus = list(machine.reachable)
        # A runner container with no GPU of its own leaves them all to its Docker sidecar.
        if machine.reachable and not set(gpus) <= set(machine.reachable):
            raise Refusal("cannot tell which GPUs are ours: the file names some that the pod cannot open.", *evidence)
        ordered = sorted(set(gpus), key=lambda gpu: (gpu.ordinal or 0, gpu.device))
        return Allocation(
            self.name, self.probe.var("NODE_NAME") or self.probe.host, tuple(ordered), tuple(evidence), ids=ids
        )

    def _read(self, name: str) -> str | None:
        path = f"{self.settings.podinfo_dir}/{name}"
        try:
            content = self.probe.read(path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise Refusal(f"cannot read {path}: {error.strerror}.") from None
        if "\0" in content:  # it would seem to name no GPU
            raise Refusal(
                f"cannot tell which GPUs are ours: {path} holds NUL bytes, as UTF-16 does.", "Write it as UTF-8."
            )
        return re.sub(r"(?m)(^|\s)#.*", "", content)

    def _privileged(self) -> bool:
        def look() -> bool:
            with open("/proc/self/status") as status:
                return any(line[:7] == "CapBnd:" and int(line[7:], 16) & _CAP_SYS_MODULE for line in status)

        return self.probe.ask("privileged", look)


def _named_nodes(source: str, machine: Machine) -> list[Gpu]:
    gpus = []
    for device in dict.fromkeys(re.findall(r"(?<![:\w])/dev/(?:dri/renderD|nvidia)[0-9]+", source)):
        if gpu := machine.by_node(device):
            gpus.append(gpu)
        elif machine.hidden:
            gpus.append(Gpu(device, access="EPERM"))
        # Anything else is the node of an unused partition slot, or of another vendor.
    return gpus


def _masks(source: str) -> dict[str, str]:
    """Also `NAME value`, and flags such as `-e NAME=value`: to overlook a mask would give the pod more GPUs."""
    pairs = re.findall(
        r"""\b(\w+_VISIBLE_DEVICES)["']?[ \t]*[=: \t][ \t]*["']?((?:[\w-]*[ \t]*,[ \t]*)*[\w-]*)""", source
    )
    values = dict(pairs)
    names = (ROCR, HIP if HIP in values else CUDA)  # HIP reads CUDA's only where it has none of its own
    return {name: re.sub(r"\s", "", values[name]) for name in names if name in values}


def _selected(masks: dict[str, str], machine: Machine, evidence: list[str]) -> list[Gpu]:
    """The file is meant for a container that is given all of /dev/dri, so it counts the whole machine."""
    view = {str(gpu.ordinal): gpu for gpu in machine.gpus}
    gpus: list[Gpu] = []
    for name, mask in masks.items():
        words = [] if mask in ("", NONE) else mask.rstrip(",").split(",")
        if gpus and words == next(iter(masks.values())).split(","):
            break  # the same list twice
        gpus = []
        for word in words:
            matches = [view[word]] if word in view else [g for g in view.values() if g.uuid.lower() == word.lower()]
            if len(matches) != 1 or not word:
                raise Refusal(f"cannot tell which GPUs are ours: {word!r} in {name} is not one GPU.", *evidence)
            gpus += matches
        view = {str(at): gpu for at, gpu in enumerate(gpus)}
    return gpus
