"""Containers that were created without aicrun. What they can reach was fixed then, so they can only be refused."""

from typing import Any

from aicrun import text
from aicrun.containers import daemon, labels
from aicrun.containers.engine import Container, Engine
from aicrun.containers.gate import builders
from aicrun.containers.owner import Owner
from aicrun.containers.request import TOOLKIT_VARIABLES, Request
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


def warn_of_call(what: str, owner: Owner) -> None:
    """For a way to start containers that no adapter reads."""
    if owner.machine.total:
        advice = "They can reach other jobs' GPUs, and stay when the run ends. Use `run` or compose."
        owner.once(text.slug(what), f"aicrun cannot fence the containers of `{what}`.", advice)


def _reach_beyond(engine: Engine, container: Container, owner: Owner) -> str:
    """What lets it reach GPUs that are not ours. Empty if nothing does."""
    owned = owner.context.allocation.gpus
    if labels.SCOPE in container.labels or len(owned) >= owner.machine.total:
        return ""
    request = daemon.request_on(engine)
    try:
        _read(container.inspection or {}, request)
    except Refusal:
        return "a device that stands for all of them"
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
    host, config = inspection.get("HostConfig") or {}, inspection.get("Config") or {}
    request.privileged = bool(host.get("Privileged"))
    for device in host.get("Devices") or ():
        request.device(device["PathOnHost"])
    for rule in host.get("DeviceCgroupRules") or ():
        request.cgroup_rule(rule)
    for wanted in host.get("DeviceRequests") or ():
        ids = wanted.get("DeviceIDs") or []
        if wanted.get("Driver") == "cdi":
            for name in ids:
                request.device(name)
        else:
            request.gpus(f'"device={",".join(ids)}"' if ids else str(wanted.get("Count") or "all"))
    for mount in inspection.get("Mounts") or ():
        source = mount.get("Source") or ""
        # Where a device cgroup holds, a bind opens nothing by itself.
        if source == "/dev" or request.rootless or request.opens_any_device:
            request.bind(source)
    if (host.get("Runtime") or "") not in _PLAIN_RUNTIMES:
        variables = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
        request.variables({name: variables[name] for name in TOOLKIT_VARIABLES if name in variables})
