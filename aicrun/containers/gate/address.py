"""The variables that lead a client to the gate, and back to the engine. Nothing here does I/O."""

import re
from collections.abc import Mapping

DOCKER, PODMAN = "DOCKER_HOST", "CONTAINER_HOST"
FOLDER_PREFIX = "gate-"
DEFAULT_SOCKET = "unix:///var/run/docker.sock"
PATTERN = rf"unix://(?:/[\w.-]+)+/aicrun-[0-9]+/{FOLDER_PREFIX}[\w-]+/\w+\.sock"


def is_gate(address: str) -> bool:
    return f"/{FOLDER_PREFIX}" in address and re.fullmatch(PATTERN, address) is not None


def dead_end(uid: int) -> str:
    """Nothing can listen there. The shims take it for a gate that is out of reach, and go to the engine."""
    return f"unix:///proc/aicrun-{uid}/{FOLDER_PREFIX}without-a-place/docker.sock"


def path_of(address: str) -> str:
    """Empty unless it is a Unix socket's."""
    scheme, _, path = address.partition("://")
    return path if scheme == "unix" else ""


def diversion(variable: str, gate: str, env: Mapping[str, str]) -> dict[str, str | None]:
    """The changes that send a client with this environment to the gate."""
    return {variable: gate, _keeper_of(variable): ungated(env).get(variable)}


def reversal(env: Mapping[str, str]) -> dict[str, str | None]:
    """The changes that undo any diversion. A gate serves one exec, so its address must not travel."""
    changes: dict[str, str | None] = {}
    for variable in (DOCKER, PODMAN):
        if is_gate(env.get(variable, "")):
            changes[variable] = env.get(_keeper_of(variable))
        if _keeper_of(variable) in env:
            changes[_keeper_of(variable)] = None
    return changes


def ungated(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in {**env, **reversal(env)}.items() if value is not None}


def _keeper_of(variable: str) -> str:
    """The variable that holds the user's own value meanwhile."""
    return f"AICRUN_{variable}"
