"""Reading and editing a resolved compose model. Nothing here does I/O."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from aicrun.containers import share
from aicrun.containers.confinement import SECURITY_OPTIONS, Confinement
from aicrun.containers.engine import Engine
from aicrun.containers.fence import Fence
from aicrun.containers.request import Request, is_steering
from aicrun.containers.share import Share

Node = dict[str, Any]


def read(service: Node, request: Request, extra: Mapping[str, str]) -> None:
    """Move whatever asks for GPUs from the service into the request."""

    def take(holder: Node, key: str, taken: Callable[[Any], bool]) -> None:
        if key in holder:
            holder[key] = [entry for entry in holder[key] if not taken(entry)]

    def reservation(entry: Node) -> bool:
        if entry.get("driver") == "cdi":
            take(entry, "device_ids", request.device)
            return not entry.get("device_ids")
        return gpus(entry, entry.get("driver") or "")

    def gpus(entry: Node, driver: str = "nvidia") -> bool:
        ids, count = entry.get("device_ids") or (), str(entry.get("count", "all"))
        return request.reservation(driver, entry.get("capabilities") or (), ids, count)

    take(service, "devices", lambda entry: request.device(entry if isinstance(entry, str) else entry["source"]))
    take(service, "volumes", lambda entry: entry.get("type") == "bind" and request.bind(entry.get("source", "")))
    take(service, "device_cgroup_rules", request.cgroup_rule)
    take(service, "group_add", lambda name: request.group(str(name)))
    take(service, "gpus", gpus)
    take(service.get("deploy", {}).get("resources", {}).get("reservations", {}), "devices", reservation)
    if request.runtime(service.get("runtime", "")):
        del service["runtime"]
    request.privileged = bool(service.get("privileged"))
    restarts = service.get("restart", "no") != "no"
    request.places_cgroup |= restarts or service.get("cgroup") == "host" or "cgroup_parent" in service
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


def rename(model: Node, project: str) -> None:
    """Networks and volumes follow the project. Images keep their names, so that an earlier build counts."""
    original = model["name"]
    for kind in ("networks", "volumes"):
        for key, resource in model.get(kind, {}).items():
            if resource.get("name") == f"{original}_{key}" and not resource.get("external"):
                resource["name"] = f"{project}_{key}"
    for name, service in model.get("services", {}).items():
        if "build" in service:
            service.setdefault("image", f"{original}-{name}")
    model["name"] = project


def own_resources(model: Node) -> Iterator[Node]:
    """Not those that the user named: they are meant to be shared or kept."""
    for kind in ("networks", "volumes"):
        yield from (r for key, r in model.get(kind, {}).items() if r.get("name") == f"{model['name']}_{key}")


def named_networks(model: Node) -> list[Node]:
    """Those that compose creates under a name that the user has chosen."""
    own = list(own_resources(model))
    return [node for node in model.get("networks", {}).values() if not node.get("external") and node not in own]


def would_meet_namesake(model: Node, service: Node) -> bool:
    """Whether it is on a network that a copy of the project is on too."""
    own = list(own_resources(model))
    networks = (model["networks"][key] for key in service.get("networks", {}))
    return service.get("network_mode") == "host" or any(network not in own for network in networks)


def rename_container(model: Node, service: Node, name: str) -> None:
    """The other services still reach it by the name that the file gave."""
    given, service["container_name"] = service["container_name"], name
    if name == given:
        return
    for network, settings in service.get("networks", {}).items():
        service["networks"][network] = {**(settings or {}), "aliases": [*(settings or {}).get("aliases", ()), given]}
    for other in model["services"].values():
        for key in ("pid", "ipc", "network_mode"):
            if other.get(key) == f"container:{given}":
                other[key] = f"container:{name}"


def mention(model: Node, services: list[str]) -> None:
    """Name the services that this command does not start, or compose would take their containers for orphans."""
    for name in services:
        model["services"].setdefault(name, {"image": "scratch", "profiles": ["aicrun-not-started"]})
