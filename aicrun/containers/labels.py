"""The labels on a job's containers, networks and volumes: whose they are, and how to tell that their owner has gone."""

import os
import time
from collections.abc import Mapping

from aicrun import text, trace
from aicrun.containers.engine import Container
from aicrun.errors import AicrunError
from aicrun.probe import user_name
from aicrun.records.identity import Job, Process, any_alive, uptime
from aicrun.records.store import Store
from aicrun.schedulers import detect
from aicrun.settings import Settings

EXEC = "aicrun.exec"  # the token of the exec that answers for it
GUARD = "aicrun.guard"  # on a guard, in place of EXEC
HELPER = "aicrun.errand"  # on a helper that ends by itself once it has started: the PID/START_TIME of its sender
ALLOCATION = "aicrun.allocation"  # the process of an allocation's exec, which keeps what its steps have left
RUN = "aicrun.run"
UID, USER = "aicrun.uid", "aicrun.user"
SCHEDULER, CLUSTER, JOB, SUBMITTED = "aicrun.scheduler", "aicrun.cluster", "aicrun.job", "aicrun.submitted"
PROCESSES = "aicrun.processes"
SCOPE = "aicrun.scope"  # containers of one scope may stop and replace each other
LASTS = "aicrun.lasts"  # "job" if it may outlive its exec and step
DEVICES, VIEW = "aicrun.devices", "aicrun.view"
STAGE = "aicrun.stage"  # a digest that copies of one command have in common
STACK = "aicrun.stack"  # a compose project's name as its files give it
OFFERED = "aicrun.offered"  # on a service of compose: the GPUs of the exec that has created it
CONFINED = "aicrun.confined"  # it has asked for --privileged, and the gate gives it all of that but foreign GPUs
# From a command line's adapter to the gate, which takes it off. It is "fixed" if the name must not be mapped.
FENCED = "aicrun.fenced"
MENTIONED = "aicrun.masks"  # It travels likewise, and lists the masks that are the user's, which beat the image's.
EXEMPT = "aicrun.gpus"  # set to "all" by the user


def of_job(job: Job | None) -> dict[str, str]:
    """Return the labels that name this user, and the job if there is one."""
    found = {UID: str(os.getuid()), USER: user_name()}
    if job:
        found |= {SCHEDULER: job.scheduler, CLUSTER: job.cluster, JOB: job.id, SUBMITTED: job.submitted}
        # The scope must differ from that of any other job with the same id.
        found[SCOPE] = f"job{job.id}-{text.digest(f'{job.cluster} {job.user} {job.submitted}')[:4]}"
    return found


def of_helper() -> dict[str, str]:
    """Return the labels for a helper container that this process starts."""
    sender = Process.current()
    return of_job(None) | {HELPER: f"{sender.pid}/{sender.started}", PROCESSES: str(sender)}


def selector(marks: Mapping[str, str]) -> str:
    """Return the label by which an exec with these labels finds all that it answers for."""
    is_allocation = marks.get(ALLOCATION) in marks.get(PROCESSES, "").split()
    name = ALLOCATION if is_allocation else EXEC
    return f"{name}={marks[name]}"


def unowned(marks: Mapping[str, str]) -> dict[str, str]:
    """Return the labels without those by which a teardown or a guard finds what to remove."""
    return {name: value for name, value in marks.items() if name not in (EXEC, ALLOCATION)}


def lasting(marks: Mapping[str, str]) -> dict[str, str]:
    """Return the labels for what outlasts the run. They say who has made it, and no teardown looks for them."""
    found = {name: value for name, value in unowned(marks).items() if name not in (USER, FENCED)}
    return found | ({LASTS: "job"} if JOB in marks else {})


def as_options(marks: Mapping[str, str]) -> list[str]:
    return [f"--label={name}={value}" for name, value in marks.items()]


def is_reserved(name: str) -> bool:
    """Return whether only aicrun may set this label."""
    return name.startswith("aicrun.") and name != EXEMPT


def _job_of(labels: Mapping[str, str]) -> Job | None:
    """Return the job that these labels name, if any."""
    if not text.is_number(labels.get(JOB, "")):
        return None
    scheduler, cluster, submitted = (labels.get(name, "") for name in (SCHEDULER, CLUSTER, SUBMITTED))
    return Job(scheduler, cluster, labels[JOB], _user_of(labels), submitted=submitted)


def _user_of(labels: Mapping[str, str]) -> str:
    return labels.get(USER) or (user_name(int(labels[UID])) if text.is_number(labels.get(UID, "")) else "")


def processes_of(labels: Mapping[str, str]) -> list[Process]:
    """Return the exec and the watchdog that these labels name."""
    return list(filter(None, map(Process.parse, labels.get(PROCESSES, "").split())))


def abandoned(container: Container, settings: Settings) -> bool:
    """Return whether there is proof that the container's exec or job has ended."""
    return has_ended(container.labels, settings, container.created)


def has_ended(labels: Mapping[str, str], settings: Settings, created: float = 0) -> bool:
    """Return whether there is proof that the exec in these labels is dead, or that its job has ended."""
    processes = processes_of(labels)
    alive = any_alive(filter(None, [*processes, Process.parse(labels.get(ALLOCATION, ""))]))
    if alive or (alive is False and LASTS not in labels):
        return not (alive or _has_new_watchdog(labels, settings))
    if processes and processes[0].is_from_another_boot() and created < time.time() - uptime():
        return True
    try:
        return bool((job := _job_of(labels)) and detect.of_job(job, settings).ended(job))
    except AicrunError:
        return False


def _has_new_watchdog(labels: Mapping[str, str], settings: Settings) -> bool:
    """Return whether the record names a live watchdog. Labels go on naming one that has been replaced."""
    with trace.ignoring(AicrunError, OSError):  # Without a record, the labels are all that is known.
        run = Store(settings.path("state_dir")).open(labels.get(RUN, ""))
        records = [run, *run.execs()]
        return any(any_alive(record.keepers()) for record in records if record.header.token == labels.get(EXEC))
    return False


def owner(labels: Mapping[str, str]) -> str:
    """Return words for whoever has made the thing with these labels."""
    if not labels.get(UID):
        return "somebody outside aicrun"
    what = f"job {labels[JOB]}" if JOB in labels else f"run {labels.get(RUN, 'unknown')}"
    return f"{what} of {_user_of(labels) or 'an unknown user'}"
