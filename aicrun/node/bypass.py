"""Noticing a container client that has not come through the fence: past both the shims and the gate."""

import itertools
import os
from collections.abc import Sequence

from aicrun import messages
from aicrun.containers import helpers
from aicrun.containers.gate import address
from aicrun.records.identity import command_line_of, environment_of
from aicrun.runs import processes

_CLIENTS = ("docker", "podman", "nerdctl", "ctr", "nvidia-docker")


def warn_of_any_below() -> bool:
    """Returns whether there is one. A client that runs for less than a second can go unseen."""
    unseen = (pid for pid in processes.descendants(is_leaf=_is_sudo_to_gate) if not _goes_to_gate(pid))
    return any(_warn_of(command_line_of(pid)) for pid in unseen)


def _is_sudo_to_gate(pid: int) -> bool:
    """What root runs does not show us its variables."""
    return any(address.is_gate(word.removeprefix(f"{address.DOCKER}=")) for word in command_line_of(pid))


def _goes_to_gate(pid: int) -> bool:
    argv = command_line_of(pid)
    variable = {"docker": address.DOCKER, "podman": address.PODMAN}.get(os.path.basename(argv[0]) if argv else "")
    leading = itertools.takewhile(lambda word: word != "run", argv)
    is_sent_elsewhere = any(word.startswith(("-H", "--host", "-c", "--context", "--url")) for word in leading)
    return bool(variable and address.is_gate(environment_of(pid).get(variable, "")) and not is_sent_elsewhere)


def _warn_of(argv: Sequence[str]) -> bool:
    if not argv or os.path.basename(argv[0]) not in _CLIENTS:
        return False
    verb = next((word for word in argv[1:] if word in ("run", "create", "exec", "compose", "build", "buildx")), "")
    if verb != "run" or any(word.startswith("--label=aicrun.") or word == helpers.IMAGE for word in argv):
        return False
    messages.warn(
        f"`{argv[0]} run` has not come through aicrun's fence.",
        "Its container can reach other jobs' GPUs, and is not removed with the run.",
        "Call docker or podman by name, or put `aicrun exec --` in front of that line.",
    )
    return True
