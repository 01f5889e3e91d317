"""Leaving a step's containers to its job.

Slurm kills whatever a step has started, so between steps nothing of ours can wait on a node but another guard. That
one watches the job's slurmstepd if the node has one that lasts, and else asks the controller.
"""

import json
import os

from aicrun import messages, programs
from aicrun.containers import labels
from aicrun.containers.context import Context, EngineUse
from aicrun.containers.guards import guard
from aicrun.errors import AicrunError
from aicrun.records.identity import Job
from aicrun.records.record import Record
from aicrun.schedulers import detect
from aicrun.schedulers.slurm import place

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


def hand_over(record: Record, context: Context, job: Job) -> list[str]:
    """Returns the names of the engines on which such a guard has taken charge. Rootless podman's die with the step."""
    handed = []
    for use in EngineUse.all_of(record):
        if not use.engine.rootless and use.has_anything(f"{labels.EXEC}={record.header.token}"):
            try:
                _start(use, context, job)
            except AicrunError as error:
                messages.warn(f"this step's containers end with it, since no guard can keep them for the job: {error}")
                continue
            record.write(f"engines/{use.engine.name}", use._replace(guarded=False))  # the first one is not replaced
            handed.append(use.engine.name)
    return handed


def _start(use: EngineUse, context: Context, job: Job) -> None:
    if not use.guarded:
        raise AicrunError(f"there is none for {use.engine.kind} here.")
    lasting = place.lasting_stepd(job.id) if job.scheduler == "slurm" else None
    orders: dict[str, object] = {"job": job.id}
    if lasting:
        orders["stepd"] = [str(lasting.pid), str(lasting.started)]
    else:
        program, *question = detect.of_job(job, context.settings).state_query(job.id)
        env = {name: value for name, value in os.environ.items() if name.startswith(_FOR_THE_CLIENT)}
        env |= {"SQUEUE_ALL": "1", **({"SPUR_CONTROLLER_ADDR": at} if (at := context.settings.controller) else {})}
        ids = {"uid": os.getuid(), "gid": os.getgid(), "groups": os.getgroups()}
        orders |= {"ask": [programs.find(program) or program, *question], "env": env, **ids}
    guard.start_for_job(use.engine, context.labels, json.dumps(orders).encode() + b"\n", asks=not lasting)
