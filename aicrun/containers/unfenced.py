"""Containers that were created without aicrun. What they can reach was fixed then, so they can only be refused."""

import copy
import re
from typing import Any

from aicrun import text
from aicrun.containers import daemon, labels
from aicrun.containers.engine import Container, Engine
from aicrun.containers.gate import builders
from aicrun.containers.gate.docker_spec import DockerSpec
from aicrun.containers.owner import Owner
from aicrun.containers.request import Request
from aicrun.errors import Refusal

_PLAIN_RUNTIMES = ("", "runc", "crun", "oci", "io.containerd.runc.v2")


def must_not_start(engine: Engine, container: Container, owner: Owner) -> None:
    if not builders.is_builder(container.name) and (how := _reach_beyond(engine, container, owner)):
        raise Refusal(
            f"will not start container {container.name}: it was created without aicrun, and reaches others' GPUs.",
            f"It has {how}.",
            "Remove it, and create it again under exec.",
        )


def warn_of_entering(engine: Engine, container: Container, owner: Owner) -> None:
    """It runs already, and may be a service that has nothing to do with GPUs."""
    if not builders.is_builder(container.name) and (how := _reach_beyond(engine, container, owner)):
        owner.once(
            f"unfenced-{container.id[:12]}",
            f"container {container.name} was created without aicrun, and reaches others' GPUs: it has {how}.",
            "Create it under exec to have it fenced.",
        )


def check_call(what: str, owner: Owner) -> None:
    """Refuse a way to start containers that no adapter reads. A pod's can be made by `run`, which is fenced."""
    if not owner.machine.total:
        return
    problem = f"aicrun cannot fence the containers of `{what}`."
    advice = "They can reach other jobs' GPUs, and stay when the run ends. Use `run` or compose."
    if not re.search(r"\bpods?\W(create|.*start)", what):
        raise Refusal(problem, advice)
    owner.once(text.slug(what), problem, advice)


def _reach_beyond(engine: Engine, container: Container, owner: Owner) -> str:
    """What lets it reach GPUs that are not ours. Empty if nothing does."""
    owned = owner.context.allocation.gpus
    if labels.SCOPE in container.labels or len(owned) >= owner.machine.total:
        return ""
    request = daemon.request_on(engine)
    try:
        _read(container.inspection or {}, request)
    except Refusal:
        return "a device or annotation that stands for GPUs"
    if request.privileged:
        return "--privileged"
    if request.binds_dev and request.rootless:
        return "a bind of /dev, with no device cgroup"
    if request.opens_any_device and (request.binds_dev or request.host_groups):
        return "a cgroup rule for any device"
    if foreign := set(request.nodes) - {node for gpu in owned for node in (gpu.device, gpu.card)}:
        return min(foreign)
    # Its numbers count the whole machine in the toolkit's own order, so only a UUID proves anything.
    picked = {word.strip().lower() for pick in request.picks for word in pick.split(",")}
    if request.everything or request.count or picked - {gpu.uuid.lower() for gpu in owned if gpu.uuid}:
        return request.asked
    return ""


def _read(inspection: dict[str, Any], request: Request) -> None:
    """Read it as the request that would create it, less what opens no device by itself."""
    host, config = copy.deepcopy(inspection.get("HostConfig") or {}), inspection.get("Config") or {}
    host |= {"Binds": [], "Mounts": [], "Annotations": host.get("Annotations") or config.get("Annotations")}
    obeys_variables = (host.get("Runtime") or "") not in _PLAIN_RUNTIMES
    DockerSpec({"HostConfig": host, "Env": list(config.get("Env") or ()) if obeys_variables else []}).read(request)
    for mount in inspection.get("Mounts") or ():
        if mount.get("Source") == "/dev" or request.rootless or request.opens_any_device:
            request.mount(mount.get("Type") or "", mount.get("Source") or "")
