"""Sending a command line's client through the gate, however it has named the engine that stands behind that."""

import os
import socket
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

from aicrun import options, programs, trace
from aicrun.containers import shims
from aicrun.containers.commands import prefix
from aicrun.containers.commands.prefix import Command
from aicrun.containers.context import Gate
from aicrun.containers.engine import Engine
from aicrun.containers.gate import address
from aicrun.errors import AicrunError
from aicrun.options import Option


class Route(NamedTuple):
    gate: Gate | None
    leading: list[str]  # the client's global options
    changes: dict[str, str | None]  # to its environment


def to_engine(leading: Sequence[Option]) -> Route:
    ungated = address.ungated(os.environ)
    return Route(None, options.words(leading), {name: ungated.get(name) for name in (address.DOCKER, address.PODMAN)})


def choose(command: Command, leading: Sequence[Option], engine: Engine, gates: Sequence[Gate]) -> Route:
    """Podman's client does most of its work without a socket, so its adapter does without the gate."""
    fitting = (gate for gate in gates if gate.variable == address.DOCKER and engine.kind == "docker")
    gate = next((gate for gate in fitting if _is_same(engine.endpoint(), gate.upstream) and _wake(gate)), None)
    if gate is None or (command.sudo and not command.as_root):  # another user cannot enter its folder
        return to_engine(leading)
    kept = [option for option in leading if option.name not in ("host", "context")]
    is_said = command.before or len(kept) < len(leading)  # sudo and env may drop the variable
    words = [*([f"--host={gate.address}"] if is_said else []), *options.words(kept)]
    return Route(gate, words, address.diversion(gate.variable, gate.address, os.environ))


def with_gate_for_root(argv: Sequence[str], gates: Sequence[Gate]) -> list[str]:
    """`sudo ./test.sh` gets the gate's variable, if sudo allows `env`."""
    gate = next((gate for gate in gates if _is_same(gate.upstream, address.DEFAULT_SOCKET)), None)
    with trace.ignoring(AicrunError):
        given, command = prefix.SUDO.scan(argv[1:])
        if gate and prefix.runs_as_root(given) and any(map(_may_use_engine, command)):
            assignment = ["env", f"{gate.variable}={gate.address}"]
            # Asking first spares the admin a report. Only trying tells whether it would want a password.
            if all(programs.call([argv[0], "-n", *how, *assignment, "true"]).code == 0 for how in (["-l"], [])):
                return [argv[0], *options.words(given), *assignment, *command]
    return list(argv)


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
