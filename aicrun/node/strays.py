"""Jobs that the command of `run` has submitted past the shims: by a full path, another PATH, or a library.

Slurm notes the host and the session that each job was sent from, and the command has a session to itself. SPUR notes
the directory, which says as much if it is the run's own worktree. That is enough to wait for such a job and count it.
It is no proof that would allow a cancel.
"""

import os
import re
import time

from aicrun import messages, trace
from aicrun.errors import Unreachable
from aicrun.records.identity import Job
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import judge, submissions
from aicrun.schedulers.base import JobStatus, Origin, Pause, Scheduler, tag
from aicrun.waiting import Wait
from aicrun.worktrees import worktree

_SLOWEST_POLL = 20


class Strays:
    """The controller forgets a job soon after its end, so `look` is also called while the command runs."""

    def __init__(self, root: Record, scheduler: Scheduler) -> None:
        self.root, self.scheduler = root, scheduler
        self._origin = Origin(os.getsid(0), os.getcwd(), time.time() - submissions.CLOCK_SKEW)
        self._is_sure = scheduler.notes_sessions or worktree.of(root) is not None
        self._found: dict[str, list[JobStatus]] = {}

    def look(self) -> None:
        sent = self.scheduler.sent_from(self._origin)
        recorded = [submission.job for submission in self.root.submissions()]
        for job_id in sorted(set(sent) - {job.id for job in recorded}):
            if not _has_ended(self._found.get(job_id)):
                statuses = [status for status in self.scheduler.lookup(job_id) if not status.was_rejected]
                if statuses and not any(_is_on_record(status, recorded) for status in statuses):
                    self._note(job_id, statuses)

    def outcome(self, pause: Pause, *, must_pass: bool) -> Verdict | None:
        """For a command that has passed: the first failure among its stray batch jobs, once those have ended."""
        with trace.ignoring(Unreachable):
            self.look()
        if not self._is_sure:
            return None
        wait, delay = Wait("the jobs that went past the shims"), 0.25
        while going_on := [
            job_id for job_id, statuses in self._found.items() if statuses[0].batch and not _has_ended(statuses)
        ]:
            pause(0.1)
            wait.tick()
            if time.monotonic() - wait.began > delay:
                delay += min(delay, _SLOWEST_POLL)
                with trace.ignoring(Unreachable):
                    self._found |= {job_id: self._again(job_id) for job_id in going_on}
        batch = (status for statuses in self._found.values() for status in statuses if status.batch)
        failures = [judge.of_submitted(one) for one in map(judge.of_allocation, batch) if one.code]
        for failure in failures:
            if failure.source == "cancel" or not must_pass:  # the script's own scancel is as unseen as its sbatch
                messages.warn(f"job {failure.job} does not count: {failure.reason}.")
        counted = [failure for failure in failures if failure.source != "cancel" and must_pass]
        return judge.fold(counted) if counted else None

    def tell_of_live(self) -> None:
        with trace.ignoring(Unreachable):
            self.look()
        if live := [job_id for job_id, statuses in self._found.items() if not _has_ended(statuses)]:
            messages.warn(f"not cancelled, since nothing proves it this run's: job {', '.join(live)}.")

    def _again(self, job_id: str) -> list[JobStatus]:
        forgotten = [status._replace(state="UNKNOWN") for status in self._found[job_id]]
        return self.scheduler.lookup(job_id) or forgotten

    def _note(self, job_id: str, statuses: list[JobStatus]) -> None:
        if job_id not in self._found:
            what = "It is waited for and counts, but may not be fenced."
            if not self._is_sure:
                what = "It came from this directory, but may be another command's, so it does not count."
            advice = "Call sbatch, srun and salloc by name, and add to PATH at its end."
            messages.warn(f"job {job_id} was submitted past aicrun's shims. {what}", advice)
        self._found[job_id] = statuses


def _is_on_record(status: JobStatus, recorded: list[Job]) -> bool:
    """In this run's, or by its tag in another's."""
    return any(map(status.is_of, recorded)) or bool(re.search(tag("[0-9a-f]{16}"), f"{status.name} {status.comment}"))


def _has_ended(statuses: list[JobStatus] | None) -> bool:
    return bool(statuses) and all(s.final or s.state == "UNKNOWN" or judge.is_stuck(s) for s in statuses or ())
