"""What this process may use: the GPUs of the exec above it, or else those that the scheduler gives it."""

import os

from aicrun import text, trace
from aicrun.ci import runner as ci
from aicrun.containers import labels, share
from aicrun.containers.context import Context
from aicrun.errors import AicrunError
from aicrun.gpus.inventory import inventory
from aicrun.gpus.model import Machine
from aicrun.probe import Probe
from aicrun.records.identity import Process
from aicrun.records.record import Record
from aicrun.schedulers import detect
from aicrun.schedulers.base import Allocation, Scheduler
from aicrun.settings import Settings


def resolve(
    settings: Settings, above: Context | None, *, on_head: bool = False
) -> tuple[Scheduler | None, Machine, Allocation]:
    """The scheduler is None where there is nothing to reserve from it."""
    probe = _probe(settings)
    if above:
        machine, outer = inventory(probe, above.settings.vendor), above.allocation
        gpus = tuple(machine.by_node(gpu.device) or gpu for gpu in outer.gpus)
        return None, machine, outer._replace(gpus=gpus, evidence=(*outer.evidence, "inherited from the exec above"))
    scheduler, machine = detect.survey(settings, probe)
    if on_head:
        evidence = "this is the command of `aicrun run`, which is in no job"
        return None, machine, Allocation(scheduler.name, probe.host, (), (evidence,))
    return scheduler, machine, detect.allocation_of(scheduler, machine)


def _probe(settings: Settings) -> Probe:
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1":
        return Probe()
    from aicrun.schedulers.slurm import answers

    return answers.probe(settings.path("state_dir"))


def context_for(
    allocation: Allocation, settings: Settings, record: Record | None, above: Context | None, until: Process | None
) -> Context:
    """With no record, for a dry run."""
    marks = labels.of_job(allocation.job)
    token = record.header.token if record else "0" * 16
    marks |= {labels.EXEC: token, labels.RUN: record.key if record else "dry-run"}
    if record:
        with trace.ignoring(AicrunError, OSError):
            marks[labels.STAGE] = text.digest((record.root if record.nested else record).header.stage)
    if above:
        marks[labels.SCOPE], shared = above.labels[labels.SCOPE], above.shared_scope
    elif allocation.job:
        shared = marks[labels.SCOPE]
    else:
        marks[labels.SCOPE], shared = token, shared_scope(until)
    return Context(
        allocation,
        settings,
        marks,
        detect.whereabouts(settings),
        shared,
        share=share.of_job(allocation, Probe()) if settings.limits == "job" else None,
        has_ports=settings.ports > 0 or "AICRUN_PORT_0" in os.environ,
    )


def shared_scope(until: Process | None) -> str:
    """Outside a job, detached containers belong to the CI job or the login."""
    return text.digest(str(ci.on_runner() or until))
