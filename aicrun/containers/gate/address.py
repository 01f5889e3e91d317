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
    """Return an address at which nothing can listen.

    The shims take it for a gate out of reach, and go to the engine.
    """
    return f"unix:///proc/aicrun-{uid}/{FOLDER_PREFIX}without-a-place/docker.sock"


def path_of(address: str) -> str:
    """Return the path of a Unix socket's address, and an empty string for any other."""
    scheme, _, path = address.partition("://")
    return path if scheme == "unix" else ""


def diversion(variable: str, gate: str, env: Mapping[str, str]) -> dict[str, str | None]:
    """Return the changes that send a client with this environment to the gate."""
    return {variable: gate, _backup_of(variable): ungated(env).get(variable)}


def reversal(env: Mapping[str, str]) -> dict[str, str | None]:
    """Return the changes that undo any diversion. A gate serves one exec, so its address must not travel."""
    changes: dict[str, str | None] = {}
    for variable in (DOCKER, PODMAN):
        if is_gate(env.get(variable, "")):
            changes[variable] = env.get(_backup_of(variable))
        if _backup_of(variable) in env:
            changes[_backup_of(variable)] = None
    return changes


def ungated(env: Mapping[str, str]) -> dict[str, str]:
    """Return the environment as it was before any diversion."""
    return {name: value for name, value in {**env, **reversal(env)}.items() if value is not None}


def _backup_of(variable: str) -> str:
    """Return the variable that holds the user's own value meanwhile."""
    return f"AICRUN_{variable}"
