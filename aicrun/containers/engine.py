"""Asking Docker or podman about containers, through the same client and connection that the user's command uses."""

import json
import math
import os
import re
import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, get_args

from aicrun import programs, text, trace
from aicrun.errors import Unreachable
from aicrun.waiting import Wait

CONNECTION_VARIABLES = (
    *("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH"),
    *("CONTAINER_HOST", "CONTAINER_CONNECTION", "CONTAINERS_STORAGE_CONF", "CONTAINERS_CONF"),
)
EngineKind = Literal["docker", "podman"]
DEFAULT_SOCKET = "unix:///var/run/docker.sock"
_endpoints: dict[str, str] = {}


class Container(NamedTuple):
    id: str
    name: str
    labels: dict[str, str]
    state: str = "running"
    created: float = math.inf
    inspection: dict[str, Any] | None = None  # all that the engine says of it


class Engine(NamedTuple):
    """One way to reach one daemon. It is put on file, so that a teardown in another process can use the same."""

    kind: EngineKind
    argv: tuple[str, ...]  # any sudo, the client, and its global options
    env: dict[str, str]
    rootless: bool = False  # podman, run by a user. Whether a Docker daemon is, only the daemon can say

    @staticmethod
    def installed() -> list["Engine"]:
        env = {name: os.environ[name] for name in CONNECTION_VARIABLES if name in os.environ}
        found = [(kind, path) for kind in get_args(EngineKind) if (path := programs.find(kind))]
        engines = [Engine(kind, (path,), env, kind == "podman" and os.getuid() != 0) for kind, path in found]
        # Asking a rootless podman anything starts a process that stays, so leave it be if it was never used.
        data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
        runtime = os.environ.get("XDG_RUNTIME_DIR")
        used = os.path.exists(f"{data}/containers") or bool(runtime and os.path.exists(f"{runtime}/libpod"))
        return [engine for engine in engines if used or not engine.rootless]

    @property
    def name(self) -> str:
        return f"{self.kind}-{text.digest(repr((self.argv, sorted(self.env.items()))))}"

    def environment(self) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if name not in CONNECTION_VARIABLES}
        return env | self.env | {"PATH": programs.without_shims(os.environ.get("PATH", os.defpath))}

    def call(self, *arguments: str, stdin: bytes = b"", timeout: float = 60, lengthy: bool = False) -> programs.Reply:
        """A `lengthy` call has real work to do, so its slowness says nothing against the engine."""
        wait = Wait(f"{self.kind} {arguments[0]}", timeout, party="" if lengthy else self.kind)
        # The working directory may be a worktree that is about to go.
        return programs.call([*self.argv, *arguments], env=self.environment(), stdin=stdin, cwd="/", wait=wait)

    def answer(self, *arguments: str) -> str:
        reply = self.call(*arguments)
        if reply.code:
            raise Unreachable(f"{self.kind} {arguments[0]} failed: {reply.complaint}")
        return reply.out

    def ids(self, *labels: str, kind: str = "container") -> list[str]:
        """Of what carries all of these labels."""
        listing = ("ps", "--all", "--no-trunc") if kind == "container" else (kind, "ls")
        return self.answer(*listing, "--quiet", *(f"--filter=label={label}" for label in labels)).split()

    def inspect(self, names: Sequence[str]) -> list[Container]:
        """Those of them that exist."""
        if not names:
            return []
        reply = self.call("container", "inspect", "--", *names)
        if reply.code and "no such" not in reply.err.lower():
            raise Unreachable(f"{self.kind} inspect failed: {reply.complaint}")
        found = json.loads(reply.out or "[]") or []
        return [
            Container(
                c["Id"],
                c["Name"].lstrip("/"),
                c["Config"].get("Labels") or {},
                c["State"]["Status"],
                _moment(c.get("Created", "")),
                c,
            )
            for c in found
        ]

    def containers(self, *labels: str) -> list[Container]:
        return self.inspect(self.ids(*labels))

    def remove(self, ids: Iterable[str], patience: float = 10) -> list[str]:
        """Kill and remove, and return what is still there. A guard may be removing them too."""
        deadline, left = time.monotonic() + patience, list(ids)
        at_once = ["--time=0"] if self.kind == "podman" else []
        while left:
            if self.call("rm", "--force", "--volumes", *at_once, *left).code == 0:
                return []
            left = [container.id for container in self.inspect(left)]
            if not left or time.monotonic() > deadline:
                break
            time.sleep(0.02)
        return left

    def endpoint(self) -> str:
        """Where the daemon is. Asking the client costs a process, so first see whether anything could redirect it."""
        if self.kind == "podman":
            return self.env.get("CONTAINER_HOST", "")
        config = os.path.join(self.env.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "contexts")
        if len(self.argv) == 1 and "DOCKER_CONTEXT" not in self.env and not os.path.exists(config):
            return self.env.get("DOCKER_HOST") or DEFAULT_SOCKET
        if not _endpoints.get(self.name):
            _endpoints[self.name] = self.call("context", "inspect", "--format={{.Endpoints.docker.Host}}").out.strip()
        return _endpoints[self.name] or DEFAULT_SOCKET


def _moment(stamp: str) -> float:
    """Python 3.10 reads neither nanoseconds nor a Z."""
    from datetime import datetime

    with trace.ignoring(ValueError):
        return datetime.fromisoformat(re.sub(r"\.[0-9]+", "", stamp).replace("Z", "+00:00")).timestamp()
    return math.inf
