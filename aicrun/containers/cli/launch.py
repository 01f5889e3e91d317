"""Hand a container command to the adapter for its program, and send its client through the gate if there is one."""

import os
import re
import socket
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

from aicrun import options, programs, trace
from aicrun.containers import logins, neighbours, shims
from aicrun.containers.cli import docker, images, parsing
from aicrun.containers.cli.parsing import Command
from aicrun.containers.context import Gate
from aicrun.containers.engine import Engine
from aicrun.containers.gate import address, builders
from aicrun.containers.owner import Launch, Owner
from aicrun.errors import AicrunError
from aicrun.options import Option

_PULLING = r"((container|image|buildx|builder) )?(run|create|pull|build|b|bake|compose|manifest inspect)\b"


def prepare(argv: Sequence[str], owner: Owner) -> Launch | None:
    """Return the fenced command, with its guard ready, or None if this is no container command."""
    command = parsing.find_command(argv, shims.CONTAINER_PROGRAMS)
    if command is None:
        return None
    if command.name in ("apptainer", "singularity"):
        from aicrun.containers.cli import apptainer

        return _with_logins(apptainer.prepare(command, owner), command, "apptainer", owner)
    leading, verb, arguments = _words_of(command)
    if command.name == "docker-compose":  # It speaks Docker's API, also where podman stands in for docker.
        engine = docker.engine_of(command, program="docker")._replace(kind="docker")
    else:
        engine = docker.engine_of(command, leading)
    gates = owner.context.gates if owner.record else ()
    if builders.saves_address([*verb, *arguments]):
        route = _to_engine(leading)
    else:
        route = _choose_route(command, leading, engine, gates)
    owner.gate = route.gate
    if verb == ["compose"]:
        from aicrun.containers.cli import compose

        head = route.leading if command.name == "docker-compose" else [*route.leading, *verb]
        launch = compose.prepare(command, head, arguments, engine, owner)
    else:
        launch = docker.prepare(command, [*route.leading, *verb], engine, owner)
        if owner.record and not route.gate and images.action_of([*verb, *arguments])[0]:
            launch = launch._replace(argv=programs.myself("_images", *launch.argv))
    gate = route.gate
    if gate and "BUILDX_BUILDER" not in command.env and (builder := builders.chosen(command.env, gate.upstream)):
        route.changes["BUILDX_BUILDER"] = builder
    launch = launch._replace(changes={**route.changes, **launch.changes})
    if owner.record and verb in (["login"], ["logout"]):
        logins.note_own(owner.record, arguments)
    may_pull = re.match(_PULLING, " ".join([*verb, *arguments[:1]])) and not options.last(leading, "config")
    return _with_logins(launch, command, engine.kind, owner) if may_pull else launch


def _with_logins(launch: Launch, command: Command, kind: str, owner: Owner) -> Launch:
    """Return the launch with the run's logins. sudo would close their descriptor, so there the gate adds them."""
    found = {} if command.sudo else logins.of(owner.context, owner.record)
    lent = logins.lend(found, kind, command.arguments, command.env, owner.context)
    return launch._replace(changes={**launch.changes, **lent.variables})


def is_container_command(argv: Sequence[str]) -> bool:
    return parsing.find_command(argv, shims.CONTAINER_PROGRAMS) is not None


def needs_gpus(argv: Sequence[str]) -> bool:
    """Return whether a command may create something that uses GPUs.

    `docker exec` or `compose down` must not queue for the GPUs that their own container holds.
    """
    command = parsing.find_command(argv, ("docker", "podman", "docker-compose"))
    if command is None:
        return True
    _, verb, arguments = _words_of(command)
    if verb == ["compose"]:
        from aicrun.containers.cli import compose

        return any(word in compose.CREATING for word in parsing.COMPOSE.scan(arguments)[1][:1])
    return " ".join(verb).removeprefix("container ") in docker.CREATING


def starts_existing(argv: Sequence[str]) -> bool:
    """Return whether this is a `start` or `restart` of containers."""
    command = parsing.find_command(argv, ("docker", "podman"))
    return command is not None and any(word in neighbours.STARTING for word in docker.split(command)[1])


def with_gate_for_root(argv: Sequence[str], gates: Sequence[Gate]) -> list[str]:
    """Return a line such as `sudo ./test.sh` with the gate's variable put in, if sudo allows `env`."""
    gate = next((gate for gate in gates if _is_same(gate.upstream, address.DEFAULT_SOCKET)), None)
    with trace.ignoring(AicrunError):  # sudo itself says what is wrong with its options.
        given, command = parsing.SUDO.scan(argv[1:])
        if gate and parsing.runs_as_root(given) and any(map(_may_use_engine, command)):
            assignment = ["env", f"{gate.variable}={gate.address}"]
            # Asking first spares the admin a report. Only trying tells whether it would want a password.
            if all(programs.call([argv[0], "-n", *how, *assignment, "true"]).code == 0 for how in (["-l"], [])):
                return [argv[0], *options.words(given), *assignment, *command]
    return list(argv)


def _words_of(command: parsing.Command) -> tuple[list[options.Option], list[str], list[str]]:
    """Return the global options, the verb, and its arguments. The program docker-compose is a verb by itself."""
    if command.name == "docker-compose":
        return [], ["compose"], command.arguments
    return docker.split(command)


class _Route(NamedTuple):
    """The way from a client to its engine."""

    gate: Gate | None
    leading: list[str]  # the client's global options
    changes: dict[str, str | None]  # to its environment


def _to_engine(leading: Sequence[Option]) -> _Route:
    ungated = address.ungated(os.environ)
    return _Route(None, options.words(leading), {name: ungated.get(name) for name in (address.DOCKER, address.PODMAN)})


def _choose_route(command: Command, leading: Sequence[Option], engine: Engine, gates: Sequence[Gate]) -> _Route:
    """Return the way through the gate of the client's engine, however the client has named that, or else the direct
    way.

    Podman's client does most of its work without a socket, so its adapter does without the gate.
    """
    fitting = (gate for gate in gates if gate.variable == address.DOCKER and engine.kind == "docker")
    gate = next((gate for gate in fitting if _is_same(engine.endpoint(), gate.upstream) and _wake(gate)), None)
    if gate is None or (command.sudo and not command.as_root):  # Another user cannot enter its folder.
        return _to_engine(leading)
    kept = [option for option in leading if option.name not in ("host", "context")]
    is_said = command.before or len(kept) < len(leading)  # sudo and env may drop the variable.
    words = [*([f"--host={gate.address}"] if is_said else []), *options.words(kept)]
    return _Route(gate, words, address.diversion(gate.variable, gate.address, os.environ))


def _may_use_engine(word: str) -> bool:
    name = os.path.basename(word)
    is_own = "/" in word and not word.startswith(shims.SYSTEMS) and os.path.isfile(word) and os.access(word, os.X_OK)
    return is_own or name in shims.RUNNERS or name.startswith("python")


def _is_same(endpoint: str, other: str) -> bool:
    paths = address.path_of(endpoint), address.path_of(other)
    return endpoint == other or (all(paths) and os.path.realpath(paths[0]) == os.path.realpath(paths[1]))


def _wake(gate: Gate) -> bool:
    """Have the gate load its code while the guard starts. Return False if it is not there, or has lost its library."""
    if find_spec("h11") is None:
        return False
    with trace.ignoring(OSError), socket.socket(socket.AF_UNIX) as link:
        link.connect(gate.path)
        return True
    return False
