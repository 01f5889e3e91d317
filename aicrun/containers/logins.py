"""A run's logins to registries: how they reach a node, and how an engine's client gets them there.

An exec holds them in memory. A client reads them through a descriptor that it inherits, in a configuration that is the
node's own in all else. Between hosts they pass through the record's secrets, since a scheduler stores variables.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from aicrun import fs, text, trace
from aicrun.containers.context import Context
from aicrun.containers.engine import config_folder
from aicrun.containers.registries import (
    HUB,
    Login,
    Logins,
    config_files,
    hide,
    host_of,
    key_of,
    read_config,
    registry_of,
)
from aicrun.records.record import LOGINS, Record

_APPTAINERS = ("APPTAINER", "SINGULARITY")  # how its variables begin


class _OnFile(NamedTuple):
    logins: Logins
    reader: str = ""  # the token of the one submission that needs them, whose exec then removes the file


def put_on_file(root: Record, logins: Logins, reader: str = "") -> None:
    """Leave the logins for the run's jobs and tasks. The teardown removes them, unless their one `reader` has."""
    if logins and not root.closing():  # A job may outlive a bare exec, and then nobody would remove them.
        root.write_secret(LOGINS, _OnFile(logins, reader))


def from_file(record: Record, *, is_on_one_node: bool) -> Logins:
    """Return the logins that were left for this exec."""
    on_file = record.root.read_secret(LOGINS, _OnFile)
    if on_file and on_file.reader == record.header.parent and is_on_one_node:
        record.root.remove_secret(LOGINS)
    return on_file.logins if on_file else {}


def hold(logins: Logins) -> str:
    """Keep the logins in this process's memory, and return the path for its context."""
    if not logins:
        return ""
    hide(logins)
    return f"/proc/{os.getpid()}/fd/{_in_memory(logins)}"


def of(context: Context, record: Record | None) -> Logins:
    """Return an exec's logins, less those that the run has replaced with a `login` or `logout` of its own."""
    with trace.ignoring(OSError, ValueError):  # They have gone with their exec.
        if context.logins and record:
            held = json.loads(fs.read_unless_pipe(Path(context.logins)))
            return {host: Login(*login) for host, login in held.items() if not record.root.marked(_mark(host))}
    return {}


def note_own(record: Record, arguments: Sequence[str]) -> None:
    """Note that the command itself logs in or out, with these arguments. The node's configuration then counts."""
    flags = ("-u", "--username", "-p", "--password", "--authfile", "--cert-dir")
    named = [word for before, word in zip(["", *arguments], arguments, strict=False) if before not in flags]
    record.root.mark(_mark(host_of(next((word for word in named if not word.startswith("-")), HUB))))


def _mark(registry: str) -> str:
    return f"login-{text.digest(registry)}"


class Lent(NamedTuple):
    """The variables by which a client finds the logins, and the descriptors that it must inherit."""

    variables: dict[str, str]
    descriptors: tuple[int, ...] = ()

    def __enter__(self) -> "Lent":
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)


def lend(logins: Logins, kind: str, argv: Sequence[str], env: Mapping[str, str], context: Context) -> Lent:
    """Return what a client of docker, podman or apptainer needs to use the logins."""
    if not logins:
        return Lent({})
    if kind == "apptainer":
        return _for_apptainer(logins, argv, env)
    return _for_podman(logins, env) if kind == "podman" else _for_docker(logins, env, context.run_folder)


def _for_docker(logins: Logins, env: Mapping[str, str], run_folder: str) -> Lent:
    """Lend the logins to Docker's client, through a folder of links to the node's configuration."""
    theirs = Path(config_folder(env)).absolute()
    config, keys = read_config(theirs / "config.json"), [key_of(host) for host in logins]
    config["auths"] |= {key_of(host): login.entry for host, login in logins.items()}
    config["credHelpers"] |= dict.fromkeys(keys, "")  # That sends the client to `auths`, past any credsStore.
    descriptor = _in_memory(config, inherited=True)
    ours = Path(run_folder, f"docker-{text.digest(str(theirs))}-{descriptor}")
    ours.mkdir(exist_ok=True)
    links = {path.name: str(path) for path in theirs.glob("*")} | {"config.json": f"/proc/self/fd/{descriptor}"}
    for name, target in links.items():
        with trace.ignoring(FileExistsError):  # An earlier call has made it.
            (ours / name).symlink_to(target)
    variables = {"DOCKER_CONFIG": str(ours), "BUILDX_CONFIG": env.get("BUILDX_CONFIG") or f"{theirs}/buildx"}
    if config.get("currentContext") and not (env.get("DOCKER_HOST") or env.get("DOCKER_CONTEXT")):
        variables["DOCKER_CONTEXT"] = config["currentContext"]  # A client that lacks the descriptor must not stray.
    return Lent(variables, (descriptor,))


def _for_podman(logins: Logins, env: Mapping[str, str]) -> Lent:
    """Lend the logins to podman. It then reads no other file, so the node's logins go along."""
    config: dict[str, Any] = {"auths": {}, "credHelpers": {}}
    for theirs in map(read_config, config_files(env)):
        for part in config:
            config[part] |= {key: value for key, value in theirs[part].items() if host_of(key) not in logins}
    config["auths"] |= {host: login.entry for host, login in logins.items()}
    descriptor = _in_memory(config, inherited=True)
    return Lent({"REGISTRY_AUTH_FILE": f"/proc/self/fd/{descriptor}"}, (descriptor,))


def _for_apptainer(logins: Logins, words: Sequence[str], env: Mapping[str, str]) -> Lent:
    """Lend apptainer the login for the image among these words. It would send any login to any registry."""
    image = next((word.removeprefix("docker://") for word in words if word.startswith("docker://")), None)
    login = logins.get(registry_of(image)) if image else None
    if not login or any(env.get(f"{prefix}_DOCKER_PASSWORD") for prefix in _APPTAINERS):
        return Lent({})
    values = {"USERNAME": login.username, "PASSWORD": login.password or login.identitytoken}
    return Lent({f"{prefix}_DOCKER_{name}": values[name] for name in values for prefix in _APPTAINERS})


def _in_memory(document: object, *, inherited: bool = False) -> int:
    descriptor = fs.memory_file("logins")
    os.set_inheritable(descriptor, inherited)
    with open(descriptor, "w", closefd=False) as file:
        json.dump(document, file)
    return descriptor
