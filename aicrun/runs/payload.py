"""A job's script: written on the head node, and run under exec on the job's own."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from aicrun import programs, text
from aicrun.errors import BadRecord
from aicrun.records import heartbeat
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.schedulers import detect, local
from aicrun.settings import Settings


class Payload(NamedTuple):
    command: tuple[str, ...]
    settings: Settings
    gpus: int | None = None
    streamed: bool = False
    on_head: bool = False
    errors_to: str = ""  # keeps stderr apart from stdout
    local: bool = False
    clients: str = ""  # the folder of the scheduler's commands, which --export=NONE takes off PATH


def write(root: Record, token: str, payload: Payload, header: Sequence[str] = ()) -> str:
    """The scheduler reads the user's own #SBATCH lines from it."""
    root.write(f"payloads/{token}", payload._replace(clients=os.path.dirname(programs.find("scontrol") or "")))
    script = script_path(root, token)
    start = shlex.join(programs.myself("_job", str(root.path), token))
    script.write_bytes(os.fsencode("\n".join(["#!/bin/sh", *header, f'exec {start} "$@"\n'])))
    return str(script)


def script_path(root: Record, name: str) -> Path:
    (root.path / "scripts").mkdir(exist_ok=True)
    return root.path / "scripts" / name


def interpreter(script: str) -> list[str]:
    """As the kernel reads a #! line. The file itself need not be executable, nor on a mount that allows it."""
    first = script.partition("\n")[0]
    return first[2:].strip().split(None, 1) if first.startswith("#!") else ["/bin/sh"]


def serve(root_path: str, token: str, *arguments: str) -> Verdict:
    from aicrun.runs.execution import Execution, Task

    root = Record(Path(root_path))
    payload = root.read(f"payloads/{token}", Payload)
    if payload is None:
        raise BadRecord(
            f"{root.path} cannot be seen from {os.uname().nodename}.", "The state directory must be shared."
        )
    path = os.environ.get("PATH", os.defpath)
    if payload.clients and payload.clients not in path.split(":"):
        os.environ["PATH"] = f"{payload.clients}:{path}"
    if payload.errors_to:
        os.dup2(os.open(payload.errors_to, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), 2)
    job_id = local.job_id_for(token) if payload.local else detect.whereabouts(payload.settings).job
    rank = os.environ.get("SPUR_NODE_RANK", "0") if os.environ.get("SPUR_JOB_ID") == job_id else "0"
    task = Task(
        (*payload.command, *arguments),
        payload.gpus,
        keep_job=True,  # it ends when this process does
        payload_of=f"{token}-{job_id}-{text.slug(rank)}",
        streamed=payload.streamed,
        on_head=payload.on_head,
    )
    if payload.local:
        heartbeat.keep_beating(local.beat_file(payload.settings, job_id))
    return Execution(task, payload.settings, root).run()
