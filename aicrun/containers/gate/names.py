"""What two jobs' containers cannot both have on one node. Nothing here does I/O.

A name that somebody else holds gets this job's suffix, which its own clients never see. Anything else, such as a port,
is a clash: if the job went on, it would test the other's server.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from aicrun import text
from aicrun.containers import labels
from aicrun.containers.engine import Container
from aicrun.containers.request import BUILT_IN_NETWORKS
from aicrun.errors import Clash

COMPOSE_PROJECT = "com.docker.compose.project"
_ANY_ADDRESS = ("", "0.0.0.0", "::")
_ABOUT_TO_START = 60  # for so long after its creation
_COMPOSE = "com.docker.compose"
_TAKE_PORTS = "Let aicrun choose free ports with --ports N, and use $AICRUN_PORT_0 and so on."


def suffix(scope: str) -> str:
    return f"-aicrun-{scope}"


def mapped(name: str, scopes: Iterable[str]) -> list[str]:
    """Return what a job's container or network is called if its name was taken. An id is never mapped."""
    return [] if is_id(name) else [name.lstrip("/") + suffix(scope) for scope in scopes]


def in_project(name: str, marks: Mapping[str, str]) -> str:
    """Return what a container of a renamed compose project would be called if the project had its own name."""
    project, stack = marks.get(COMPOSE_PROJECT), marks.get(labels.STACK)
    return stack + name.removeprefix(project) if project and stack and name.startswith(project) else name


def detaching(project: str, marks: Mapping[str, str]) -> str:
    """Return the fact that the exec with these labels detaches a compose project, which the API does not show."""
    return f"exec {marks[labels.EXEC]} detaches the project {project}"


def as_given(container: Container) -> str:
    """Return a container's name as its job knows it."""
    return container.name.removesuffix(suffix(container.labels.get(labels.SCOPE, "")))


def is_id(word: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", word) is not None


def unmapped(reply: bytes, scopes: Iterable[str]) -> bytes:
    """Return an engine's reply without the job's suffixes."""
    for scope in scopes:
        reply = reply.replace(suffix(scope).encode(), b"")
    return reply


class Claim(NamedTuple):
    """Something on the node that only one container can have."""

    what: str
    advice: str
    address: str = ""  # of the host, for a port

    def meets(self, other: "Claim") -> bool:
        addresses = {self.address, other.address}
        return self.what == other.what and (len(addresses) == 1 or not addresses.isdisjoint(_ANY_ADDRESS))


def claims_of(container: Container, *, has_own_ports: bool = False) -> list[Claim]:
    """Return what a container needs for itself alone while it runs."""
    found = [Claim(f"port {port}", _TAKE_PORTS, address) for address, port in published_ports(container)]
    if container.host_config.get("NetworkMode") == "host" and not has_own_ports:
        found += [Claim(f"the host's network for {role}", _TAKE_PORTS) for role in _roles(container)]
    networks = ((container.inspection or {}).get("NetworkSettings") or {}).get("Networks") or {}
    for network, endpoint in networks.items():
        found += claims_on_network(container, network, (endpoint or {}).get("Aliases") or ())
    # Where compose has passed the shims by, the project has no name of its own.
    project = container.labels.get(COMPOSE_PROJECT)
    for mount in (container.inspection or {}).get("Mounts") or ():
        if project and mount.get("RW") and (mount.get("Name") or "").startswith(f"{project}_"):
            found.append(Claim(f"the volume {mount['Name']}", "Call `docker compose` by name, or give it a -p."))
    return found


def claims_on_network(container: Container, network: str, aliases: Iterable[str]) -> list[Claim]:
    """Return the names to which a container answers on a network."""
    if network in BUILT_IN_NETWORKS:
        return []
    advice = f"That network is no job's own. Remove it, and let the script create it: docker network rm {network}"
    return [Claim(f"the name {name} on the network {network}", advice) for name in (as_given(container), *aliases)]


def _roles(container: Container) -> Iterator[str]:
    """Yield what makes two containers copies of one server. Many a test has the host's network, and listens nowhere."""
    marks, config = container.labels, container.config
    yield f"a container {as_given(container)}"
    if marks.get(f"{_COMPOSE}.oneoff") == "False":
        stack = marks.get(labels.STACK) or marks.get(COMPOSE_PROJECT)
        yield f"the service {marks.get(f'{_COMPOSE}.service')} of {stack}"
    elif not config.get("AttachStdout") and labels.STAGE in marks:
        command = text.digest(repr((marks[labels.STAGE], config.get("Entrypoint"), config.get("Cmd"))))
        yield f"the same detached command ({config.get('Image')}, {command})"


def published_ports(container: Container) -> list[tuple[str, str]]:
    """Return the addresses and ports of the host that a container has asked for by number."""
    if container.host_config.get("NetworkMode") == "host":
        return []
    return [
        (binding.get("HostIp") or "", f"{binding['HostPort']}/{port.partition('/')[2] or 'tcp'}")
        for port, bindings in (container.host_config.get("PortBindings") or {}).items()
        for binding in bindings or ()
        if text.is_number(binding.get("HostPort") or "") and int(binding["HostPort"])
    ]


def find_clash(ours: Container, wanted: list[Claim], others: Iterable[Container]) -> Clash | None:
    """Return the error for a claim that another container has. Of two that are about to start, the older wins."""
    for other in others:
        is_ahead = other.state == "created" and 0 < ours.created - other.created < _ABOUT_TO_START
        if is_ahead or other.state in ("running", "paused", "restarting"):
            for claim in (claim for claim in wanted if any(map(claim.meets, claims_of(other)))):
                return Clash(
                    f"container {as_given(ours)} was not started: {labels.owner(other.labels)} has {claim.what}.",
                    claim.advice,
                )
    return None
