"""Leaving a step's containers to its job.

Slurm kills whatever a step has started, so between steps nothing of ours can wait on a node but another guard. That
one watches a process that lasts as long as the job if the node has one, and else asks the controller.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from aicrun import messages, programs, trace
from aicrun.containers import labels
from aicrun.containers.context import Context, EngineUse
from aicrun.containers.engine import Engine
from aicrun.containers.gate import address
from aicrun.containers.guards import guard, image
from aicrun.errors import AicrunError
from aicrun.probe import Probe
from aicrun.records.identity import Job, this_host
from aicrun.records.record import Record
from aicrun.schedulers import detect
from aicrun.schedulers.slurm import place, site

_FOR_THE_CLIENT = (
    "PATH",
    "HOME",
    "LD_LIBRARY_PATH",
    "SLURM_CONF",
    "SLURM_JWT",
    "SPUR_CONF",
    "SPUR_CONTROLLER",
    "SPUR_AUTH",
)
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_USERS = ("/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/run/nscd", "/var/lib/sss/pipes")


def hand_over(record: Record, context: Context, job: Job) -> list[str]:
    """Returns the names of the engines on which such a guard has taken charge. Rootless podman's die with the step."""
    handed = []
    for use in EngineUse.all_of(record):
        if not use.engine.rootless and use.has_anything(f"{labels.EXEC}={record.header.token}"):
            try:
                _take_charge(use, record, context, job)
            except AicrunError as error:
                messages.warn(f"this step's containers end with it, since no guard can keep them for the job: {error}")
                continue
            record.write(f"engines/{use.engine.name}", use._replace(guarded=False))  # the first one is not replaced
            handed.append(use.engine.name)
    return handed


def _take_charge(use: EngineUse, record: Record, context: Context, job: Job) -> None:
    if not use.guarded:
        raise AicrunError(f"there is none for {use.engine.kind} here.")
    token = context.labels[labels.EXEC]
    start(use.engine, record, context, context.labels, f"{token}-job", f"{labels.EXEC}={token}")


def last_exec(record: Record, context: Context) -> Record | None:
    """Return the exec on this host that the job ends with. A batch script of the user's own has none."""
    job, scope = context.allocation.job, context.labels[labels.SCOPE]
    for candidate in [record, record.root, *record.root.scripts(), *record.root.tasks()]:
        header = candidate.header
        is_whole = header.token == scope or (job and header.role == "job script" and header.job == job.id)
        if is_whole and header.creator.host == this_host() and not candidate.closing():
            return candidate
    return None


def start(engine: Engine, record: Record, context: Context, marks: dict[str, str], token: str, label: str) -> None:
    """Start a guard that removes what has `label` when the job of this exec ends."""
    job, last = context.allocation.job, last_exec(record, context)
    options: list[str] = []
    orders: dict[str, object]
    if last or not job:
        orders = {"sockets": guard.socket_of_exec((last or record).header.token)}
    elif re.search(
        f"(?m) {(lasting := place.stepd_sockets(job.id, lasting=True))}$", Probe().read_or("/proc/net/unix")
    ):
        orders = {"sockets": lasting}
    else:
        program, *question = detect.of_job(job, context.settings).state_query(job.id)
        program, env = programs.find(program) or program, _environment(context)
        orders = {"sockets": place.stepd_sockets(job.id), "job": job.id, "ask": [program, *question], "env": env}
        groups = {*os.getgroups(), os.stat(address.path_of(engine.endpoint())).st_gid}
        options = [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in sorted(groups))]
        options += [image.bind(os.path.realpath(path), path, "readonly") for path in _client_files(job, program)]
    guard.start_lasting(engine, marks, token, label, orders, options)


def _environment(context: Context) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name.startswith(_FOR_THE_CLIENT)}
    env |= {"SQUEUE_ALL": "1", **({"SPUR_CONTROLLER_ADDR": at} if (at := context.settings.controller) else {})}
    with trace.ignoring(OSError):  # the guard has no home directory to read it from
        env.setdefault("SPUR_AUTH_TOKEN", Path("~/.spur/token").expanduser().read_text().strip())
    return env


def _client_files(job: Job, program: str) -> list[str]:
    """Return what the scheduler's client needs of the host's files, without any that another of them holds."""
    found = {os.path.normpath(path) for path in _needed_by(job, program) if path[:1] == "/" and os.path.exists(path)}
    return sorted(path for path in found if not any(str(folder) in found for folder in Path(path).parents))


def _needed_by(job: Job, program: str) -> Iterator[str]:
    libraries = image.libraries([program])
    yield from (program, *libraries, *_USERS)
    if job.scheduler == "spur":
        yield os.environ.get("SPUR_CONF") or "/etc/spur"
    else:
        yield from site.client_files(Probe())
    if job.scheduler == "slurm" or not libraries:  # Slurm loads plugins, and a site's script may call anything
        yield from _SYSTEM
        yield from os.environ.get("LD_LIBRARY_PATH", "").split(":")
