"""Reading and editing a resolved compose model. Nothing here does I/O."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from aicrun.containers.engine import Engine
from aicrun.containers.fence import Fence
from aicrun.containers.request import Request, is_steering

Node = dict[str, Any]
# With no driver named, any one of these makes the daemon choose a GPU driver.
_GPU_CAPABILITIES = {"gpu", "amd", "nvidia", "compute", "compat32", "display", "graphics", "utility", "video"}


def read(service: Node, request: Request, extra: Mapping[str, str]) -> None:
    """Move whatever asks for GPUs from the service into the request."""

    def take(holder: Node, key: str, taken: Callable[[Any], bool]) -> None:
        if key in holder:
            holder[key] = [entry for entry in holder[key] if not taken(entry)]

    def reservation(entry: Node) -> bool:
        if entry.get("driver") == "cdi":
            take(entry, "device_ids", request.device)
            return not entry.get("device_ids")
        driver, capabilities = entry.get("driver"), set(entry.get("capabilities", ()))
        if driver:
            return (driver in ("amd", "nvidia") or "gpu" in capabilities) and gpus(entry)
        return bool(capabilities & _GPU_CAPABILITIES) and gpus(entry)

    def gpus(entry: Node) -> bool:
        request.capabilities += entry.get("capabilities") or ()
        ids = entry.get("device_ids")
        return request.gpus(f'"device={",".join(ids)}"' if ids else str(entry.get("count", "all")))

    take(service, "devices", lambda entry: request.device(entry if isinstance(entry, str) else entry["source"]))
    take(service, "volumes", lambda entry: entry.get("type") == "bind" and request.bind(entry.get("source", "")))
    take(service, "device_cgroup_rules", request.cgroup_rule)
    take(service, "group_add", lambda name: request.group(str(name)))
    take(service, "gpus", gpus)
    take(service.get("deploy", {}).get("resources", {}).get("reservations", {}), "devices", reservation)
    if request.runtime(service.get("runtime", "")):
        del service["runtime"]
    request.privileged = bool(service.get("privileged"))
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
