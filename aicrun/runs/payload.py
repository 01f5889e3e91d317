"""A job's script: written on the head node, and run under exec on the job's own."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from aicrun import drafts, launchers, programs, trace
from aicrun.ci.context import StepContext
from aicrun.containers.images.wish import InImage
from aicrun.records import space
from aicrun.records.header import Role
from aicrun.records.record import Record
from aicrun.runs import spur_script
from aicrun.settings import Settings


class Payload(NamedTuple):
    command: tuple[str, ...]
    settings: Settings
    gpus: int | None = None
    streamed: bool = False
    on_head: bool = False  # of a cluster, where it owns no GPU
    errors_to: str = ""  # keeps stderr apart from stdout
    local: bool = False
    clients: str = ""  # the folder of the scheduler's commands, which --export=NONE takes off PATH
    role: Role = "job script"
    unset: tuple[str, ...] = ()  # variables that only our own options have brought into the job
    debug: bool = False
    forwarded: tuple[str, ...] = ()  # the names of --env, whose values the trace must hide
    within: str = ""  # on a plain host: the record of the exec under which the run was started
    submitted_as: str = ""  # what Slurm would report as the job's command
    owns_log: bool = False  # the command writes to it directly, since it may read it back
    serves_steps: bool = False  # in place of a command
    keeps_failure: float = 0  # for this long
    ci: StepContext | None = None
    image: InImage | None = None
    per_node: bool = False


def write(root: Record, token: str, payload: Payload, header: Sequence[str] = (), for_spur: str | None = None) -> str:
    """Save the script to submit, with the user's #SBATCH lines. `for_spur` is the text by which SPUR is to place it."""
    clients = os.path.dirname(programs.find("scontrol") or "")
    root.write(f"payloads/{token}", payload._replace(clients=clients, debug=trace.enabled))
    start = programs.myself("_job", str(root.path), token)
    if for_spur is None:
        return save_script(root, token, launchers.script(start, comments=header))
    words = " ".join(f"$'{spur_script.escaped(word)}'" for word in start)  # SPUR gives any script to bash
    return save_script(root, token, spur_script.text(token, ["#!/bin/bash", *header], f'exec {words} "$@"', for_spur))


def save_original(root: Record, token: str, source: bytes) -> str:
    """As sbatch does, take the user's script as it is now. It may call itself by $0."""
    return save_script(root, f"{token}.original", source, 0o700)


def save_script(root: Record, name: str, source: bytes, mode: int = 0o600) -> str:
    path = root.path / "scripts" / name
    space.insist(lambda: drafts.publish_with_folder(path, source, mode), root.path)
    return str(path)


def interpreter(script: str) -> list[str]:
    """As the kernel reads a #! line. The file itself need not be executable, nor on a mount that allows it."""
    first = script.partition("\n")[0]
    return first[2:].strip().split(None, 1) if first.startswith("#!") else ["/bin/sh"]
