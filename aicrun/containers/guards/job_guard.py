"""Leaving a step's containers to its job.

Slurm kills whatever a step has started, so between steps nothing of ours can wait on a node but another guard. That
one watches the job's slurmstepd if the node has one that lasts, and else asks the controller.
"""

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
from aicrun.settings import Settings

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
    token = context.labels[labels.EXEC]
    orders = orders_for(job, context.settings)
    guard.start_lasting(use.engine, context.labels, f"{token}-job", f"{labels.EXEC}={token}", orders)


def orders_for(job: Job, settings: Settings) -> dict[str, object]:
    """Return how a guard on this node can tell that the job has ended."""
    if job.scheduler == "slurm" and (lasting := place.lasting_stepd(job.id)):
        return guard.orders_to_await([lasting])
    program, *question = detect.of_job(job, settings).state_query(job.id)
    env = {name: value for name, value in os.environ.items() if name.startswith(_FOR_THE_CLIENT)}
    env |= {"SQUEUE_ALL": "1", **({"SPUR_CONTROLLER_ADDR": at} if (at := settings.controller) else {})}
    ids = {"uid": os.getuid(), "gid": os.getgid(), "groups": os.getgroups()}
    return {"job": job.id, "ask": [programs.find(program) or program, *question], "env": env, **ids}
