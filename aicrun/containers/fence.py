"""The fence: from what a container asks for and what its job owns, what it gets. Nothing here does I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from aicrun import text
from aicrun.containers import gpu_lists
from aicrun.containers.request import Request, View
from aicrun.errors import Refusal
from aicrun.gpus import masks
from aicrun.gpus.model import KFD, Gpu, Machine, listing
from aicrun.schedulers.base import Allocation


class Holdings(NamedTuple):
    allocation: Allocation
    machine: Machine
    gids: Mapping[str, int]  # by device node, and by the names of the GPU groups
    privileged: str = "auto"  # the setting
    spares_hip: bool = False  # CUDA's mask stands in the place of HIP's, unless that is passed


class Fence(NamedTuple):
    gpus: tuple[Gpu, ...]
    devices: tuple[str, ...]  # AMD: nodes to pass under their host names
    uuids: tuple[str, ...]  # NVIDIA: for its container toolkit, which also brings the driver's libraries
    gids: tuple[int, ...]
    env: dict[str, str]
    privileged: bool
    view: View
    capabilities: tuple[str, ...] = ()  # NVIDIA: besides gpu, which every request has
    confined: bool = False  # it gets all that --privileged gives, but foreign GPUs

    @property
    def nodes(self) -> list[str]:
        """All of its GPUs'."""
        return [node for gpu in self.gpus for node in (gpu.device, gpu.card) if node]


def decide(request: Request, holdings: Holdings) -> Fence:
    allocation, machine = holdings.allocation, holdings.machine
    if request.asked and not allocation.gpus:
        program = "srun" if allocation.in_step else "sbatch"
        raise Refusal(
            f"{allocation.owner} has no GPUs on {allocation.node}, but the container asks for {request.asked}.",
            *allocation.evidence,
            f"Request one: {program} --gpus=1 ..." if allocation.scheduler in ("slurm", "spur") else "",
        )
    is_kept = not machine.total or not (request.confines or holdings.privileged in ("drop", "refuse"))
    privileged = request.privileged and is_kept
    if request.privileged and not privileged and holdings.privileged == "refuse":
        raise Refusal(
            "--privileged gives a container every GPU of the node, and the `privileged` setting refuses it.",
            "Remove the flag, or add the capabilities you need with --cap-add.",
        )
    view = _view(request, privileged) if machine.total else "own"
    # Only a device cgroup hides a GPU in sysfs. Without one, PyTorch counts all that it finds there, up to HIP's mask.
    needs_hip = machine.vendor == "amd" and (request.rootless or request.opens_any_device or request.has_hip_mask)
    gpus = _selected(request, holdings)
    gpus, env = gpu_lists.translate(request.masks, gpus, view, allocation, machine, needs_hip=needs_hip)

    keeps_hip = request.has_hip_mask or {masks.HIP, masks.OPENCL} & set(request.masks)
    if holdings.spares_hip and masks.HIP in env and not keeps_hip:
        env[masks.CUDA] = env.pop(masks.HIP)
    if request.in_other_step and view != "own":
        _must_not_count(env, machine)

    devices: list[str] = []
    uuids = masks.uuids(gpus) if machine.vendor == "nvidia" else []
    env |= dict.fromkeys(sorted(request.toolkit), "none")
    # An image may say "all", which the vendor's runtime obeys if it is the default.
    if machine.vendor == "nvidia":
        env["NVIDIA_VISIBLE_DEVICES"] = ",".join(uuids) or "void"
    elif machine.total:
        env["AMD_VISIBLE_DEVICES"] = "none"
    if machine.vendor != "nvidia" and gpus:
        devices = [KFD, *(gpu.device for gpu in gpus), *(gpu.card for gpu in gpus if gpu.card in request.nodes)]

    # One render node that is in sight but closed by its mode stops ROCr altogether.
    in_sight = [gpu.device for gpu in machine.gpus] if devices and (view != "own" or request.binds_dev) else []
    gids = {holdings.gids.get(name, 0) for name in (*devices, *in_sight, *request.groups)} - {0}
    if not request.host_groups:
        gids.clear()
    gids |= {int(group) for group in request.groups if text.is_number(group)}
    capabilities = tuple(name for name in dict.fromkeys(request.capabilities) if name not in ("", "gpu"))
    groups = tuple(sorted(gids))
    return Fence(gpus, tuple(devices), tuple(uuids), groups, env, privileged, view, capabilities, request.confines)


def _view(request: Request, privileged: bool) -> View:
    if request.rootless:
        return "host" if privileged or request.binds_dev else "own"
    return "machine" if privileged or (request.binds_dev and request.opens_any_device) else "own"


def _must_not_count(env: Mapping[str, str], machine: Machine) -> None:
    """A number counts within the GPUs that the container's cgroup allows, while a UUID is the same everywhere."""
    constrained = len(machine.reachable) < machine.total
    if constrained and any(map(text.is_number, env.get(masks.ROCR, "").split(","))):
        raise Refusal(
            "the rootless Docker daemon runs in another job or step, so no mask can name our GPUs in its container.",
            "Pass --device /dev/dri in place of --privileged or a bind of /dev, or start the daemon in this step.",
        )


def _selected(request: Request, holdings: Holdings) -> tuple[Gpu, ...]:
    allocation = holdings.allocation
    owned = allocation.gpus
    chosen: set[Gpu] = set()
    for node in request.nodes:
        gpu = next((gpu for gpu in owned if node in (gpu.device, gpu.card)), None)
        if gpu is None:
            raise Refusal(
                f"the container asks for {node}, which {allocation.owner} does not own.",
                f"It owns: {' '.join(gpu.device for gpu in owned)}",
                "Pass --device /dev/dri, and aicrun puts these in its place.",
            )
        chosen.add(gpu)
    for pick in request.picks:
        chosen.update(gpu_lists.resolve("the GPU list", pick, owned, allocation, holdings.machine))
    if request.count is not None:
        if request.count > len(owned):
            has = f"{allocation.owner} has {len(owned)}: {listing(owned)}"
            raise Refusal(f"the container asks for {text.count(request.count, 'GPU')}, but {has}.")
        chosen.update(owned[: request.count])
    narrowed = request.nodes or request.picks or request.count is not None
    if narrowed and not request.everything:
        return tuple(gpu for gpu in owned if gpu in chosen)
    return owned if request.asked or request.offered or request.privileged else ()
