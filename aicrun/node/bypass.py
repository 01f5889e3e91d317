"""Noticing a container client that has not come through the fence: by a full path, sudo, or another PATH."""

import os
from collections.abc import Sequence

from aicrun import messages
from aicrun.containers.guards import guard
from aicrun.records.identity import command_line_of
from aicrun.runs import processes

_CLIENTS = ("docker", "podman", "nerdctl", "ctr", "nvidia-docker")


def warn_of_any_below() -> bool:
    """Returns whether there is one. A client that runs for less than a second can go unseen."""
    return any(_warn_of(command_line_of(pid)) for pid in processes.descendants())


def _warn_of(argv: Sequence[str]) -> bool:
    if not argv or os.path.basename(argv[0]) not in _CLIENTS:
        return False
    verb = next((word for word in argv[1:] if word in ("run", "create", "exec", "compose", "build", "buildx")), "")
    if verb != "run" or any(word.startswith("--label=aicrun.") or word == guard.IMAGE for word in argv):
        return False
    messages.warn(
        f"`{argv[0]} run` has not come through aicrun's fence.",
        "Its container can reach other jobs' GPUs, and is not removed with the run.",
        "Call docker or podman by name and without sudo, or put `aicrun exec --` in front of that line.",
    )
    return True
