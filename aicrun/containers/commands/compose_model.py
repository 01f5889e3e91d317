"""Reading and editing a resolved compose model. Nothing here does I/O."""

from collections.abc import Callable, Mapping
from typing import Any

from aicrun.containers import share
from aicrun.containers.confinement import SECURITY_OPTIONS, Confinement
from aicrun.containers.engine import Engine
from aicrun.containers.fence import Fence
from aicrun.containers.request import Request, Volume, is_steering, resolved
from aicrun.containers.share import Share

Node = dict[str, Any]


def read(service: Node, request: Request, extra: Mapping[str, str]) -> None:
    """Move whatever asks for GPUs from the service into the request."""

    def take(holder: Node, key: str, taken: Callable[[Any], bool]) -> None:
        if key in holder:
            holder[key] = [entry for entry in holder[key] if not taken(entry)]

    def reservation(entry: Node, *implied: str) -> bool:
        capabilities, count = [*entry.get("capabilities", ()), *implied], str(entry.get("count", "all"))
        return request.reservation(entry.get("driver", ""), capabilities, entry.get("device_ids", []), count)

    take(service, "devices", lambda e: request.device(e if isinstance(e, str) else resolved(e["source"])))
    take(service, "volumes", lambda entry: request.mount(entry.get("type", ""), entry.get("source", "")))
    take(service, "device_cgroup_rules", request.cgroup_rule)
    take(service, "group_add", lambda name: request.group(str(name)))
    take(service, "gpus", lambda entry: reservation(entry, "gpu"))
    take(service.get("deploy", {}).get("resources", {}).get("reservations", {}), "devices", reservation)
    if request.runtime(service.get("runtime", "")):
        del service["runtime"]
    request.privileged = bool(service.get("privileged"))
    request.annotations(service.get("annotations", {}))
    policy = service.get("deploy", {}).get("restart_policy")
    request.placement(
        restart=service.get("restart", "") if policy is None else policy.get("condition", ""),
        cgroup_parent=service.get("cgroup_parent", ""),
        cgroup_namespace=service.get("cgroup", ""),
    )
    environment = service.get("environment", {})
    steering = {name: environment.pop(name) for name in list(environment) if is_steering(name)}
    request.variables({name: value for name, value in steering.items() if value is not None} | dict(extra))


def apply(service: Node, decided: Fence, engine: Engine) -> None:
    service["devices"] = [*service.get("devices", ()), *(f"{device}:{device}" for device in decided.devices)]
    if decided.uuids:
        reservations = service.setdefault("deploy", {}).setdefault("resources", {}).setdefault("reservations", {})
        wanted = {"driver": "nvidia", "device_ids": list(decided.uuids), "capabilities": ["gpu", *decided.capabilities]}
        reservations.setdefault("devices", []).append(wanted)
    groups = ["keep-groups"] if engine.rootless and decided.gids else map(str, decided.gids)
    service["group_add"] = list(dict.fromkeys([*map(str, service.get("group_add", ())), *groups]))
    service["environment"] = service.get("environment", {}) | decided.env
    service["privileged"] = decided.privileged


def confine(service: Node, confinement: Confinement) -> None:
    service["cap_add"], service["cap_drop"] = ["ALL"], []
    more = {
        "security_opt": [*SECURITY_OPTIONS, "systempaths=unconfined"],
        "devices": [f"{path}:{path}" for path in confinement.devices if ":" not in path],
        "device_cgroup_rules": list(confinement.rules),
    }
    for key, entries in more.items():
        present = service.get(key, [])
        service[key] = present + [entry for entry in entries if entry not in present]


def limit(service: Node, ours: Share) -> None:
    """Compose has no word for memory nodes, which the gate adds."""
    resources = service.get("deploy", {}).get("resources", {})
    memory = resources.get("limits", {}).pop("memory", 0) or service.get("mem_limit", 0)
    reserved = resources.get("reservations", {}).pop("memory", 0) or service.get("mem_reservation", 0)
    sizes = map(share.size, (memory, service.get("memswap_limit", 0), reserved))
    granted = ours.narrowed(Share(share.numbers(service.get("cpuset", "")), (), *sizes))
    keys = ("cpuset", "mem_limit", "memswap_limit", "mem_reservation")
    for key, value in zip(keys, (share.listed(granted.cpus), *granted[2:]), strict=True):
        if value:
            service[key] = value
    if "limits" in resources and granted.memory:  # compose wants the two to agree
        resources["limits"]["memory"] = str(granted.memory)


def label(node: Node, marks: Mapping[str, str]) -> None:
    node["labels"] = {**node.get("labels", {}), **marks}


def rename(model: Node, project: str, *, networks: bool) -> None:
    """Give the project another name. Images keep theirs, so that an earlier build counts."""
    for key, network in created(model, "networks").items():
        if networks and network["name"] == f"{model['name']}_{key}":
            network["name"] = f"{project}_{key}"
    for name, image in built_images(model).items():
        model["services"][name]["image"] = image
    model["name"] = project


def built_images(model: Node) -> dict[str, str]:
    """Return the image of each service that says how to build it."""
    services = model.get("services", {}).items()
    return {name: node.get("image", f"{model['name']}-{name}") for name, node in services if "build" in node}


def created(model: Node, kind: str) -> dict[str, Node]:
    """Return the networks or volumes that compose would create and remove, by their keys."""
    return {key: node for key, node in model.get(kind, {}).items() if not node.get("external")}


def own_networks(model: Node) -> list[Node]:
    """Return those that are named after the project. The user has named the others, perhaps to share them."""
    return [node for key, node in created(model, "networks").items() if node["name"] == f"{model['name']}_{key}"]


def as_volume(node: Node) -> Volume:
    """In a resolved model every dollar sign is doubled."""
    options, marks = (
        {key: str(value).replace("$$", "$") for key, value in node.get(section, {}).items()}
        for section in ("driver_opts", "labels")
    )
    return Volume(node["name"], node.get("driver", ""), options, marks)


def use_existing(node: Node, name: str) -> None:
    """Have compose use this network or volume as it is, and never create it anew."""
    node.clear()
    node |= {"name": name, "external": True}


def mention(model: Node, services: list[str]) -> None:
    """Name the services that this command does not start, or compose would take their containers for orphans."""
    for name in services:
        model["services"].setdefault(name, {"image": "scratch", "profiles": ["aicrun-not-started"]})
