"""Who a process that holds GPU memory is, and whether it is one of the job's own."""

import contextlib
import os
import re
from typing import NamedTuple

import psutil

from aicrun.containers import labels
from aicrun.containers.context import Context
from aicrun.containers.engine import Container, Engine
from aicrun.errors import AicrunError
from aicrun.probe import Probe
from aicrun.records.identity import environment_of
from aicrun.schedulers.slurm import place


class Holder(NamedTuple):
    description: str
    ours: bool


def identify(pid: int, context: Context) -> Holder:
    scopes = (context.labels.get(labels.SCOPE), context.shared_scope)
    try:
        process = psutil.Process(pid)
        parts = [f"pid {pid} ({process.name()}) of {process.username()}"]
    except psutil.Error:
        # The driver's pids are the host's. From inside a PID namespace, a container of ours may be this one.
        return Holder(f"pid {pid}, which is not visible from here", _has_containers(context.shared_scope))
    if container := _container(pid):
        parts.append(f"in container {container.name}")
        if labels.SCOPE in container.labels:
            parts.append(f"from {labels.owner(container.labels)}")
        return Holder(" ".join(parts), container.labels.get(labels.SCOPE, "none") in scopes)
    found = place.from_cgroup(Probe(), pid)
    job = found.job if found else environment_of(pid).get("SLURM_JOB_ID")
    if job:
        parts.append(f"in job {job}")
    own_job = context.allocation.job
    return Holder(" ".join(parts), bool(own_job and job and job in (own_job.id, place.sluid(Probe()))))


def _container(pid: int) -> Container | None:
    found = re.search(r"[0-9a-f]{64}", Probe().read_or(f"/proc/{pid}/cgroup"))
    if found is None:
        return None
    for engine in Engine.installed():
        with contextlib.suppress(AicrunError):
            for container in engine.inspect([found[0]]):
                return container
    return Container(found[0], found[0][:12], {})


def _has_containers(scope: str) -> bool:
    for engine in Engine.installed():
        with contextlib.suppress(AicrunError):
            if engine.ids(f"{labels.SCOPE}={scope}", f"{labels.UID}={os.getuid()}", labels.EXEC):
                return True
    return False
