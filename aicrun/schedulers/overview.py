"""Many jobs at the cost of one query. Whatever that leaves unclear is for the caller to ask job by job."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from aicrun import text
from aicrun.records.identity import Job
from aicrun.schedulers.base import JobStatus, Scheduler


class Overview:
    """The user's jobs as they are now. It has no names or tokens, so the submit time tells a job from a later one."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._cluster = scheduler.cluster
        self._by_id: defaultdict[str, list[JobStatus]] = defaultdict(list)
        for row in scheduler.overview():
            for job_id in {row.id, row.array or row.id}:
                self._by_id[job_id].append(row)

    def of(self, job: Job, known: Iterable[JobStatus] = ()) -> list[JobStatus]:
        """Empty unless every row is surely the job's. `known` is what an earlier lookup has proved to be."""
        proven = {status.id: status.submitted for status in known}
        rows = {row.id: row for job_id in (job.id, *proven) for row in self._by_id.get(job_id, ())}.values()
        is_sure = all(row.submitted in (job.submitted, proven.get(row.id)) for row in rows)
        return list(rows) if is_sure and job.cluster == self._cluster else []


def covers(scheduler: Scheduler, job: Job) -> bool:
    """Whether the job is known well enough to be found in an overview."""
    return scheduler.queues and job.scheduler == scheduler.name and bool(job.id and job.submitted)


def cancel(scheduler: Scheduler, jobs: Sequence[Job], timeout: float) -> dict[Job, JobStatus]:
    """As `Scheduler.cancel`, for those of the jobs that an overview shows. Returns what it last showed of each."""
    plain = [job for job in jobs if covers(scheduler, job) and not job.array]
    shown: dict[Job, JobStatus] = {}

    def find() -> list[JobStatus]:
        overview = Overview(scheduler)
        shown.clear()
        shown.update({job: row for job in plain for row in overview.of(job) if not row.array})
        return list(shown.values())

    if len(plain) > 1:
        scheduler.cancel_found(find, text.count(len(plain), "job"), scheduler.cluster, timeout)
    return shown
