"""Putting on file which job a submission became, while its id is too new to have been given out again."""

from aicrun import text, trace
from aicrun.errors import Unreachable
from aicrun.records.identity import Job
from aicrun.records.record import Record, Submission
from aicrun.schedulers.base import JobStatus, Scheduler

CLOCK_SKEW = 5  # by which the controller's clock may be behind the submitter's


def note(root: Record, submission: Submission, scheduler: Scheduler) -> Submission:
    """For a submission that has just been told its id. That is written first, since the scheduler may not answer."""
    root.note_submission(submission)
    with trace.ignoring(Unreachable):
        submission = submission._replace(job=_identified(submission, scheduler))
        root.note_submission(submission)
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
    return named[0].identifying(job) if _is_new(named[0], submission) else without_id


def _is_new(status: JobStatus, submission: Submission) -> bool:
    """For a job whose token the site has taken away."""
    return text.is_number(status.submitted) and int(status.submitted) >= submission.began - CLOCK_SKEW
