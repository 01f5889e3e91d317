"""Telling whether a record has lost its keeper, where the record alone cannot say."""

from aicrun import trace
from aicrun.errors import AicrunError
from aicrun.records import lifecycle
from aicrun.records.record import Record, Submission
from aicrun.runs.world import World


def observe_closely(record: Record, world: World) -> lifecycle.Facts:
    """An exec on another host cannot be seen. But it is dead if it ran in a job that has ended."""
    facts = lifecycle.observe(record)
    if facts.keeper == "unknown" and not facts.closing:
        with trace.ignoring(AicrunError):
            if _job_has_ended(record, world):
                return facts._replace(keeper="dead")
    return facts


def _job_has_ended(record: Record, world: World) -> bool:
    progress = record.progress()
    if job := progress.job:
        return world.has_ended(job) and world.scheduler(job.scheduler).knows_node(progress.node)
    submission = _submission_of(record)
    return submission is not None and world.has_ended(submission.job)


def _submission_of(record: Record) -> Submission | None:
    """For a script or task that was killed before it had asked about its job."""
    header = record.header
    if header.is_script:
        return record.root.submission(header.parent)
    return next((one for one in record.root.jobs_on_file() if header.job and one.job.id == header.job), None)
