"""Having the engine run one of the host's programs on a folder, with rights that the user lacks."""

import os
from collections.abc import Sequence

from aicrun import programs
from aicrun.containers import daemon, labels
from aicrun.containers.engine import Engine
from aicrun.containers.guards import guard
from aicrun.errors import AicrunError

TREE = "/tree"


def run(engine: Engine, folder: str, command: Sequence[str], *options: str) -> programs.Reply:
    """In an empty container that has the folder as TREE."""
    if not guard.make_image(engine):
        raise AicrunError(f"{engine.kind} cannot make the empty image {guard.IMAGE}.")
    program, *arguments = command
    container = [_bind(folder, TREE), lend(program), *guard.bare_container(rootless=daemon.is_rootless(engine))]
    marks = labels.as_options(labels.of_errand())
    return engine.call("run", *marks, *options, *container, f"/{program}", *arguments, timeout=600, lengthy=True)


def lend(program: str) -> str:
    """The option that makes it /PROGRAM in the container."""
    return _bind(os.path.realpath(programs.find(program, "/usr/bin:/bin") or f"/bin/{program}"), f"/{program}")


def _bind(source: str, target: str) -> str:
    """The value is a line of CSV."""
    quoted = source.replace('"', '""')
    return f'--mount=type=bind,"source={quoted}",target={target}'
