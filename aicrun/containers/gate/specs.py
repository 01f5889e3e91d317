"""Read and rewrite the body of a request to create a container, in Docker's API and in podman's own.

JSON is read as the engine reads it: a key in any letter case, the last of several, and objects merged. The engine is
sent what we have read, with one spelling of each key, so the two cannot differ on what it says.
"""

import copy
import json
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from aicrun.containers import share
from aicrun.containers.fence import Fence
from aicrun.containers.privileged import SECURITY_OPTIONS, Confinement
from aicrun.containers.request import BUILT_IN_NETWORKS, Request, Volume, is_steering, resolved
from aicrun.containers.share import Share
from aicrun.errors import UsageError

T = TypeVar("T")
Document = dict[str, Any]
Lookup = Callable[[str], str]  # from a name as the client has it to the engine's
_PLAIN_RUNTIMES = ("", "runc", "crun", "oci", "io.containerd.runc.v2")
_NOT_THE_HOSTS = (
    *("hostname", "domainname", "user", "attachstdin", "attachstdout", "attachstderr", "exposedports", "tty"),
    *("openstdin", "stdinonce", "env", "cmd", "healthcheck", "argsescaped", "image", "volumes", "workingdir"),
    *("entrypoint", "networkdisabled", "macaddress", "onbuild", "labels", "stopsignal", "stoptimeout", "shell"),
    *("networkingconfig", "name"),
)


class DockerSpec:
    """The body of Docker's create request. Its methods change the document in place."""

    def __init__(self, document: Document) -> None:
        self.document = document
        is_flat = not field(document, "HostConfig", dict) and "HostConfig" not in document
        # Older engines take the host's fields from the top level, if there is no HostConfig.
        flat = {key: document.pop(key) for key in list(document) if is_flat and key.casefold() not in _NOT_THE_HOSTS}
        self.host = section(document, "HostConfig")
        self.host |= flat
        self.labels: dict[str, str] = section(document, "Labels")
        self.image = field(document, "Image", str)

    def read(self, request: Request) -> None:
        """Move whatever asks for GPUs into the request."""
        host = self.host
        take(host, "Devices", dict, lambda device: request.device(resolved(field(device, "PathOnHost", str))))
        take(host, "DeviceRequests", dict, lambda wanted: _read_device_request(wanted, request))
        take(host, "DeviceCgroupRules", str, request.cgroup_rule)
        take(host, "Binds", str, lambda bind: ":" in bind and request.bind(bind))
        take(host, "Mounts", dict, lambda mount: request.mount(field(mount, "Type", str), _source_of(mount)))
        take(host, "GroupAdd", str, request.group)
        request.annotations(field(host, "Annotations", dict))
        if request.runtime(field(host, "Runtime", str)):
            del host["Runtime"]
        request.privileged = field(host, "Privileged", bool)
        request.placement(
            restart=field(field(host, "RestartPolicy", dict), "Name", str),
            cgroup_parent=field(host, "CgroupParent", str),
            cgroup_namespace=field(host, "CgroupnsMode", str),
        )
        request.variables(variables_of(self.document))
        take(self.document, "Env", str, request.entry)

    def apply(self, decided: Fence) -> None:
        """Give the container what the fence has decided."""
        self._add_devices(decided.devices)
        if decided.uuids:
            capabilities = [["gpu", *decided.capabilities]]
            add(self.host, "DeviceRequests", [{"DeviceIDs": list(decided.uuids), "Capabilities": capabilities}])
        add(self.host, "GroupAdd", map(str, decided.gids))
        set_variables(self.document, decided.env)
        put(self.host, "Privileged", decided.privileged)

    def confine(self, confinement: Confinement) -> None:
        """Give the container what stands for --privileged."""
        for key, value in {"CapAdd": ["ALL"], "CapDrop": [], "MaskedPaths": [], "ReadonlyPaths": []}.items():
            put(self.host, key, value)
        is_chosen = any(option.startswith("apparmor") for option in items(self.host, "SecurityOpt", str))
        add(self.host, "SecurityOpt", (o for o in SECURITY_OPTIONS if not (is_chosen and o.startswith("apparmor"))))
        self._add_devices(confinement.devices)
        add(self.host, "DeviceCgroupRules", confinement.rules)

    def limit(self, ours: Share) -> None:
        """Hold the container to the job's CPUs and memory."""
        for key, value in limits_within(ours, self.host).items():
            put(self.host, key, value)

    def binds(self) -> dict[str, str]:
        """Return the sources of its binds, by their targets."""
        parts = (bind.split(":") for bind in items(self.host, "Binds", str) if ":" in bind)
        mounts = filter(_is_bind, items(self.host, "Mounts", dict))
        pairs = [*((part[1], part[0]) for part in parts), *((field(m, "Target", str), _source_of(m)) for m in mounts)]
        return {os.path.normpath(target): source for target, source in pairs}

    def volumes(self) -> list[Volume]:
        """Return the named volumes that it mounts."""
        driver = field(self.host, "VolumeDriver", str)
        found = [volume for bind in items(self.host, "Binds", str) for volume in Volume.in_bind(bind, driver)]
        for mount in items(self.host, "Mounts", dict):
            if field(mount, "Type", str) == "volume" and (name := _source_of(mount)):
                wanted = field(mount, "VolumeOptions", dict)
                config, marks = field(wanted, "DriverConfig", dict), field(wanted, "Labels", dict)
                found.append(Volume(name, field(config, "Name", str), field(config, "Options", dict), marks))
        return found

    def bind(self, source: str, target: str, *, recursive: bool = True) -> None:
        """Add a bind, in place of any at that target. Unlike an entry of Binds, this never makes a missing source."""
        take(self.host, "Binds", str, lambda bind: ":" in bind and os.path.normpath(bind.split(":")[1]) == target)
        take(self.host, "Mounts", dict, lambda mount: os.path.normpath(field(mount, "Target", str)) == target)
        options = {} if recursive else {"BindOptions": {"NonRecursive": True}}
        add(self.host, "Mounts", [{"Type": "bind", "Source": source, "Target": target, **options}])

    def variables(self) -> dict[str, str]:
        return variables_of(self.document)

    def set_variable(self, name: str, value: str) -> None:
        set_variables(self.document, {name: value})

    @property
    def has_host_network(self) -> bool:
        return field(self.host, "NetworkMode", str) == "host"

    def resolve(self, container: Lookup, network: Lookup) -> None:
        """Put the engine's names in for the containers and networks that it refers to."""
        for key in ("NetworkMode", "PidMode", "IpcMode"):
            kind, is_other, other = field(self.host, key, str).partition("container:")
            if is_other:
                self.host[key] = f"container:{container(other)}"
            elif kind and key == "NetworkMode":
                self.host[key] = network(kind)
        if sources := items(self.host, "VolumesFrom", str):
            self.host["VolumesFrom"] = _volumes_from(sources, container)
        endpoints = self._endpoints()
        for name in list(endpoints):
            endpoints[network(name)] = endpoints.pop(name) or {}
        for holder in (self.host, *endpoints.values()):
            if links := items(holder, "Links", str):
                holder["Links"] = [_link(link, container) for link in links]

    def answer_to(self, alias: str) -> None:
        """Give it an alias on each of its networks that has names at all."""
        endpoints, first = self._endpoints(), field(self.host, "NetworkMode", str)
        if first not in BUILT_IN_NETWORKS and ":" not in first and not endpoints:
            endpoints = section(section(self.document, "NetworkingConfig"), "EndpointsConfig")
            endpoints[first] = {}
        for name, endpoint in endpoints.items():
            if name not in BUILT_IN_NETWORKS:
                add(endpoint, "Aliases", [alias])

    def _endpoints(self) -> Document:
        return field(field(self.document, "NetworkingConfig", dict), "EndpointsConfig", dict)

    def _add_devices(self, paths: Iterable[str]) -> None:
        present = {field(device, "PathInContainer", str) for device in items(self.host, "Devices", dict)}
        new = (path for path in paths if path not in present)
        add(self.host, "Devices", ({"PathOnHost": p, "PathInContainer": p, "CgroupPermissions": "rwm"} for p in new))


class LibpodSpec:
    """The body of podman's own create request, with the methods of DockerSpec."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.labels: dict[str, str] = section(document, "labels")
        self.image = field(document, "image", str) or field(document, "rootfs", str)

    def read(self, request: Request) -> None:
        document = self.document
        for key in ("devices", "host_device_list"):
            take(document, key, dict, lambda device: request.device(field(device, "path", str)))
        take(document, "device_cgroup_rule", dict, lambda rule: request.cgroup_rule(_written(rule)))
        take(document, "mounts", dict, lambda mount: request.mount(_kind_of(mount), field(mount, "source", str)))
        take(document, "overlay_volumes", dict, lambda volume: request.mount("bind", field(volume, "source", str)))
        take(document, "groups", str, request.group)
        request.annotations(field(document, "annotations", dict))
        if request.runtime(field(document, "oci_runtime", str)):
            del document["oci_runtime"]
        request.placement(
            restart=field(document, "restart_policy", str),
            cgroup_parent=field(document, "cgroup_parent", str),
            cgroup_namespace=field(field(document, "cgroupns", dict), "nsmode", str),
        )
        request.privileged = field(document, "privileged", bool)
        env = section(document, "env")
        take(document, "unsetenv", str, request.entry)
        request.variables({name: str(env.pop(name)) for name in list(env) if is_steering(name)})

    def apply(self, decided: Fence) -> None:
        self._add_devices([*decided.devices, *(f"nvidia.com/gpu={uuid}" for uuid in decided.uuids)])
        add(self.document, "groups", map(str, decided.gids))
        if decided.devices and not decided.gids:  # In a user namespace only the user's own groups open the GPUs.
            section(self.document, "annotations")["run.oci.keep_original_groups"] = "1"
        section(self.document, "env").update(decided.env)
        put(self.document, "privileged", decided.privileged)

    def confine(self, confinement: Confinement) -> None:
        freedoms = {"cap_add": ["ALL"], "cap_drop": [], "unmask": ["ALL"], "selinux_opts": ["disable"]}
        for key, value in {**freedoms, "seccomp_profile_path": "unconfined", "apparmor_profile": "unconfined"}.items():
            put(self.document, key, value)
        self._add_devices(path for path in confinement.devices if ":" not in path)
        add(self.document, "device_cgroup_rule", map(_structured, confinement.rules))

    def limit(self, ours: Share) -> None:
        cpu, memory = (section(section(self.document, "resource_limits"), key) for key in ("cpu", "memory"))
        cpus, nodes = (share.numbers(field(cpu, key, str)) for key in ("cpus", "mems"))
        sizes = (field(memory, key, int) for key in ("limit", "swap", "reservation"))
        granted = ours.narrowed(Share(cpus, nodes, *sizes))
        cpu |= {"cpus": share.listed(granted.cpus), "mems": share.listed(granted.nodes)}
        limits = {"limit": granted.memory, "swap": granted.with_swap, "reservation": granted.reserved}
        memory |= {key: value for key, value in limits.items() if value}

    def binds(self) -> dict[str, str]:
        return {_target_of(mount): field(mount, "source", str) for mount in items(self.document, "mounts", dict)}

    def volumes(self) -> list[Volume]:
        """Return the named volumes that it mounts. One with options for its driver is left for podman to create."""
        plain = (v for v in items(self.document, "volumes", dict) if "volume-opt" not in str(field(v, "Options", list)))
        return [Volume(name) for volume in plain if (name := field(volume, "Name", str))]

    def bind(self, source: str, target: str, *, recursive: bool = True) -> None:
        take(self.document, "mounts", dict, lambda mount: _target_of(mount) == target)
        options = ["rbind" if recursive else "bind"]
        add(self.document, "mounts", [{"type": "bind", "source": source, "destination": target, "options": options}])

    def variables(self) -> dict[str, str]:
        return field(self.document, "env", dict)

    def set_variable(self, name: str, value: str) -> None:
        section(self.document, "env")[name] = value

    @property
    def has_host_network(self) -> bool:
        return field(field(self.document, "netns", dict), "nsmode", str) == "host"

    def resolve(self, container: Lookup, network: Lookup) -> None:
        for namespace in (field(self.document, key, dict) for key in ("netns", "pidns", "ipcns")):
            if field(namespace, "nsmode", str) == "container":
                namespace["value"] = container(field(namespace, "value", str))
        if sources := items(self.document, "volumes_from", str):
            self.document["volumes_from"] = _volumes_from(sources, container)
        networks = field(self.document, "Networks", dict)
        for name in list(networks):
            networks[network(name)] = networks.pop(name) or {}

    def answer_to(self, alias: str) -> None:
        for name, network in field(self.document, "Networks", dict).items():
            if name not in BUILT_IN_NETWORKS:
                add(network, "aliases", [alias])

    def _add_devices(self, paths: Iterable[str]) -> None:
        add(self.document, "devices", ({"path": path} for path in paths))


def read_inspection(inspection: Document, request: Request) -> None:
    """Read an existing container as the request that would create it, less what opens no device by itself."""
    host, config = copy.deepcopy(inspection.get("HostConfig") or {}), inspection.get("Config") or {}
    mounts = inspection.get("Mounts") or ()
    opening = [m for m in mounts if m.get("Source") == "/dev" or request.rootless or request.opens_any_device]
    host |= {"Binds": [], "Mounts": opening, "Annotations": host.get("Annotations") or config.get("Annotations")}
    obeys_variables = (host.get("Runtime") or "") not in _PLAIN_RUNTIMES
    DockerSpec({"HostConfig": host, "Env": list(config.get("Env") or ()) if obeys_variables else []}).read(request)


def variables_of(document: Document) -> dict[str, str]:
    """Return the variables in a create or exec request of Docker's API."""
    return dict(entry.split("=", 1) for entry in items(document, "Env", str) if "=" in entry)


def set_variables(document: Document, values: dict[str, str]) -> None:
    take(document, "Env", str, lambda entry: entry.partition("=")[0] in values)
    add(document, "Env", (f"{name}={value}" for name, value in values.items()))


def limits_within(ours: Share, resources: Document) -> Document:
    """Return the fields that hold a container with these resources to our share."""
    cpus, nodes = (share.numbers(field(resources, key, str)) for key in ("CpusetCpus", "CpusetMems"))
    sizes = (field(resources, key, int) for key in ("Memory", "MemorySwap", "MemoryReservation"))
    granted = ours.narrowed(Share(cpus, nodes, *sizes))
    found = {
        "CpusetCpus": share.listed(granted.cpus),
        "CpusetMems": share.listed(granted.nodes),
        "Memory": granted.memory,
        "MemorySwap": granted.with_swap,
        "MemoryReservation": granted.reserved,
    }
    return {key: value for key, value in found.items() if value}


def parse(body: bytes) -> Document:
    """Return the object in a request's body. What follows the first value is ignored."""
    try:
        found, _ = json.JSONDecoder(object_pairs_hook=_merged).raw_decode(body.decode(errors="replace").lstrip())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"cannot read the request as JSON: {error}.") from None
    if not isinstance(found, dict):
        raise UsageError("cannot read the request: expected a JSON object.")
    return found


def field(holder: Document, key: str, kind: type[T]) -> T:
    """Return a key's value, or an empty one.

    The key gets this spelling, so a list or object can be changed in place.
    """
    spellings = [name for name in holder if name.casefold() == key.casefold()]
    value = _merged((key, holder.pop(name)) for name in spellings).get(key)
    if value is not None and type(value) is not kind:
        raise UsageError(f"cannot read the request: {key} has the wrong type.")
    if value is not None:
        holder[key] = value
    return kind() if value is None else value


def section(holder: Document, key: str) -> Document:
    """Return the object under a key, which is made if it is missing."""
    holder[key] = found = field(holder, key, dict)
    return found


def items(holder: Document, key: str, kind: type[T]) -> list[T]:
    """Return the list under a key, whose items must be of this kind."""
    found = field(holder, key, list)
    if any(type(item) is not kind for item in found):
        raise UsageError(f"cannot read the request: an item of {key} has the wrong type.")
    return found


def take(holder: Document, key: str, kind: type[T], is_taken: Callable[[T], bool]) -> None:
    """Remove from the list under a key the items that `is_taken` accepts."""
    if found := items(holder, key, kind):
        holder[key] = [item for item in found if not is_taken(item)]


def add(holder: Document, key: str, more: Iterable[Any]) -> None:
    """Append to the list under a key the items that it lacks."""
    present = field(holder, key, list)
    if new := [item for item in more if item not in present]:
        holder[key] = present + new


def put(holder: Document, key: str, value: Any) -> None:
    """Set a key, in place of all its spellings."""
    field(holder, key, type(value))
    holder[key] = value


def _merged(pairs: Iterable[tuple[str, Any]]) -> Document:
    found: Document = {}
    for key, value in pairs:
        earlier = found.pop(key, None)
        if isinstance(earlier, dict) and isinstance(value, dict):
            value = _merged([*earlier.items(), *value.items()])
        found[key] = value
    return found


def _read_device_request(wanted: Document, request: Request) -> bool:
    driver, ids = field(wanted, "Driver", str), items(wanted, "DeviceIDs", str)
    capabilities = [str(name) for choice in items(wanted, "Capabilities", list) for name in choice]
    count = field(wanted, "Count", int)
    return request.reservation(driver, capabilities, ids, str(count) if "Count" in wanted else "all")


def _volumes_from(sources: list[str], container: Lookup) -> list[str]:
    return [container(name) + colon + mode for name, colon, mode in (source.partition(":") for source in sources)]


def _link(link: str, container: Lookup) -> str:
    name, _, alias = link.partition(":")
    found = container(name)
    return link if found == name else f"{found}:{alias or name}"


def _is_bind(mount: Document) -> bool:
    return field(mount, "Type", str) == "bind"


def _source_of(mount: Document) -> str:
    return field(mount, "Source", str)


def _target_of(mount: Document) -> str:
    return os.path.normpath(field(mount, "destination", str))


def _kind_of(mount: Document) -> str:
    """Return the type of one of podman's mounts. To the runtime, an option alone makes it a bind."""
    return "bind" if {"bind", "rbind"} & set(items(mount, "options", str)) else field(mount, "type", str) or "bind"


def _written(rule: Document) -> str:
    """Return one of podman's device rules in Docker's words. A number that is missing, null or -1 means any."""
    numbers = ((field(rule, key, int), key in rule) for key in ("major", "minor"))
    major, minor = (number if is_given and number >= 0 else "*" for number, is_given in numbers)
    return f"{field(rule, 'type', str) or 'a'} {major}:{minor} rwm"


def _structured(rule: str) -> Document:
    kind, numbers, access = rule.split()
    major = numbers.partition(":")[0]
    return {"allow": True, "type": kind, "access": access} | ({} if major == "*" else {"major": int(major)})
