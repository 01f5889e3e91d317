"""Putting a job on file: before the scheduler is called, and again while its id is too new to have been reused."""

from typing import Any

from aicrun import text, trace
from aicrun.errors import Unreachable
from aicrun.records import fresh
from aicrun.records.identity import Job, Process
from aicrun.records.record import Record, Submission, Via
from aicrun.runs.watch import Ended
from aicrun.schedulers.base import JobStatus, Scheduler

CLOCK_SKEW = 5  # by which the controller's clock may be behind the submitter's


def write_ahead(
    root: Record, scheduler: Scheduler, via: Via, token: str, tasks: int = 0, name: str = "", **facts: Any
) -> Submission:
    """`facts` are further fields of the submission. Raises Ended if the run is over.

    A teardown leaves the sentinel and then reads this, so one sees the other.
    """
    job = Job(scheduler.name, scheduler.cluster, "", scheduler.probe.user, token, array=bool(tasks), name=name)
    facts |= {"sent": scheduler.clock.wall(), "filed": fresh.now(root.path)}
    submission = Submission(job, via, Process.current(), rejected=False, tasks=tasks, **facts)
    root.note_submission(submission)
    if over := root.sentinel():
        root.note_submission(submission._replace(rejected=True))
        raise Ended(over)
    return submission


def note_id(root: Record, submission: Submission, scheduler: Scheduler) -> Submission:
    """For a submission that has just been told its id. That is written first, since the scheduler may not answer."""
    root.note_submission(submission)
    with trace.ignoring(Unreachable):
        submission = submission._replace(job=_identified(submission, scheduler))
        root.note_submission(submission)
        if root.sentinel():  # the teardown may have looked for the job before it was there
            scheduler.cancel(submission.job, patience=0)
        elif submission.comment and submission.job.submitted:  # its id and submit time now tell it from others
            scheduler.set_comment(submission.job, submission.comment)
    return submission


def _identified(submission: Submission, scheduler: Scheduler) -> Job:
    """The id alone proves nothing: a site's wrapper may print other numbers, or use an allocation that it has kept."""
    job, without_id = submission.job, submission.job._replace(id="")
    named = [status for status in scheduler.lookup(job.id, job.cluster) if status.user == job.user]
    for status in named:
        if status.is_of(job):
            return status.identifying(job)
    for status in scheduler.status(without_id):
        if status.can_stand_for(without_id):
            return status.identifying(without_id)
    if not named:
        return job
    if not _is_new(named[0], submission):
        return without_id
    # The site has taken the token away, or else ours is over and forgotten, and the id is another job's already.
    return named[0].identifying(job) if job.name in ("", named[0].name) else job


def _is_new(status: JobStatus, submission: Submission) -> bool:
    return text.is_number(status.submitted) and int(status.submitted) >= submission.sent - CLOCK_SKEW
