"""A name that somebody else holds gets this job's suffix. Its own clients never see that. Nothing here does I/O."""

import re
from collections.abc import Iterable, Mapping

from aicrun.containers import labels
from aicrun.containers.engine import Container

COMPOSE_PROJECT = "com.docker.compose.project"


def suffix(scope: str) -> str:
    return f"-aicrun-{scope}"


def mapped(name: str, scopes: Iterable[str]) -> list[str]:
    """What a job's container or network of this name is called if the name was taken. An id is never mapped."""
    return [] if is_id(name) else [name.lstrip("/") + suffix(scope) for scope in scopes]


def in_project(name: str, marks: Mapping[str, str]) -> str:
    """Return what a container of a renamed compose project would be called if the project had its own name."""
    project, stack = marks.get(COMPOSE_PROJECT), marks.get(labels.STACK)
    return stack + name.removeprefix(project) if project and stack and name.startswith(project) else name


def as_given(container: Container) -> str:
    return container.name.removesuffix(suffix(container.labels.get(labels.SCOPE, "")))


def is_id(word: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", word) is not None


def unmapped(reply: bytes, scopes: Iterable[str]) -> bytes:
    for scope in scopes:
        reply = reply.replace(suffix(scope).encode(), b"")
    return reply
