"""The body of podman's own create request, as an adapter round the fence. It serves as DockerSpec does."""

import os
from collections.abc import Iterable

from aicrun.containers import share
from aicrun.containers.confinement import Confinement
from aicrun.containers.fence import Fence
from aicrun.containers.gate.docker_spec import Lookup
from aicrun.containers.gate.documents import Document, add, field, items, put, section, take
from aicrun.containers.request import BUILT_IN_NETWORKS, Request, Volume, is_steering
from aicrun.containers.share import Share


class LibpodSpec:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.labels: dict[str, str] = section(document, "labels")
        self.image = field(document, "image", str) or field(document, "rootfs", str)

    def read(self, request: Request) -> None:
        document = self.document
        for key in ("devices", "host_device_list"):
            take(document, key, dict, lambda device: request.device(field(device, "path", str)))
        take(document, "device_cgroup_rule", dict, lambda rule: request.cgroup_rule(_written(rule)))
        take(
            document, "mounts", dict, lambda m: request.mount(field(m, "type", str) or "bind", field(m, "source", str))
        )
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
        request.variables({name: str(env.pop(name)) for name in list(env) if is_steering(name)})

    def apply(self, decided: Fence) -> None:
        self._add_devices([*decided.devices, *(f"nvidia.com/gpu={uuid}" for uuid in decided.uuids)])
        add(self.document, "groups", map(str, decided.gids))
        if decided.devices and not decided.gids:  # in a user namespace only the user's own groups open the GPUs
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
        """One with options for its driver is left for podman to create."""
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
        networks = field(self.document, "Networks", dict)
        for name in list(networks):
            networks[network(name)] = networks.pop(name) or {}

    def answer_to(self, alias: str) -> None:
        for name, network in field(self.document, "Networks", dict).items():
            if name not in BUILT_IN_NETWORKS:
                add(network, "aliases", [alias])

    def _add_devices(self, paths: Iterable[str]) -> None:
        add(self.document, "devices", ({"path": path} for path in paths))


def _target_of(mount: Document) -> str:
    return os.path.normpath(field(mount, "destination", str))


def _written(rule: Document) -> str:
    major, minor = (field(rule, key, int) if key in map(str.lower, rule) else -1 for key in ("major", "minor"))
    return f"{field(rule, 'type', str) or 'a'} {major}:{minor} rwm".replace("-1", "*")


def _structured(rule: str) -> Document:
    kind, numbers, access = rule.split()
    major = numbers.partition(":")[0]
    return {"allow": True, "type": kind, "access": access} | ({} if major == "*" else {"major": int(major)})
