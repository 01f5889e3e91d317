"""The job that an exec runs in."""

import os

from aicrun import messages, text, trace
from aicrun.errors import AicrunError
from aicrun.records.verdict import Verdict
from aicrun.schedulers import detect
from aicrun.schedulers.base import Allocation, JobStatus
from aicrun.settings import Settings


def is_ending_unseen(allocation: Allocation, settings: Settings) -> bool:
    """Whether the scheduler may be ending a job of srun's or salloc's. Their caller learns only the tasks' codes."""
    statuses = _statuses(allocation, settings) if allocation.has_later_steps else None
    return statuses is not None and not any(status.batch or status.state == "RUNNING" for status in statuses)


def may_be_ending(allocation: Allocation, settings: Settings) -> bool:
    statuses = _statuses(allocation, settings)
    return statuses is not None and not any(status.state == "RUNNING" for status in statuses)


def poll_interval() -> float:
    """Return the seconds between a SPUR task's questions about its job. A whole step asks at most twice a second."""
    tasks = os.environ.get("SPUR_NTASKS", "")
    return max(5, int(tasks) / 2 if text.is_number(tasks) else 0)


def verdict_if_ended(allocation: Allocation, settings: Settings) -> Verdict | None:
    """Return the verdict for a command whose job has ended or been requeued. No answer is no end."""
    for status in _statuses(allocation, settings) or ():
        if status.final or status.state == "PENDING":
            return Verdict.cancelled(f"its job {status.id} is {status.state}")
    return None


def _statuses(allocation: Allocation, settings: Settings) -> list[JobStatus] | None:
    """None outside a job, and empty if the scheduler does not answer."""
    if allocation.job is None:
        return None
    with trace.ignoring(AicrunError):
        return detect.of_job(allocation.job, settings).status(allocation.job)
    return []


def cancel(allocation: Allocation, settings: Settings) -> None:
    """Last of all, since it ends this process too."""
    if not (allocation.job and allocation.batch):
        return
    job = allocation.job
    try:
        scheduler = detect.of_job(job, settings)
        # In any other state the scheduler is ending or requeuing it, and a cancel would overrule that.
        if any(status.state == "RUNNING" and not status.preempted for status in scheduler.status(job)):
            messages.note(f"cancelling job {job.id}, since this exec was interrupted (--keep-job prevents that)")
            if any(status.state == "RUNNING" for status in scheduler.cancel(job, timeout=0)):
                messages.warn(f"job {job.id} is still running after scancel.")
        elif not job.submitted:
            messages.warn(f"job {job.id} was not cancelled: its controller could not be asked.")
    except AicrunError as error:
        messages.warn(f"job {job.id} could not be cancelled: {error}")
