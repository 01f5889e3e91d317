"""Jobs that the command of `run` has submitted past the shims: by a full path, another PATH, or a library.

Slurm notes the session that each job was sent from, and the command has a session to itself. Any scheduler notes the
directory, which says as much if it is the run's own worktree. That is enough to wait for such a job and count it.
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
from aicrun.runs.excuses import Dependency
from aicrun.schedulers.base import JobStatus, Origin, Pause, Scheduler, tag
from aicrun.waiting import Wait
from aicrun.worktrees import worktree

_SLOWEST_POLL = 20


class Strays:
    """The controller forgets a job soon after its end, so `look` is also called while the command runs."""

    def __init__(self, root: Record, scheduler: Scheduler, folder: str, since: float) -> None:
        self.root, self.scheduler = root, scheduler
        is_private = worktree.of(root) is not None
        self._origin = Origin(os.getsid(0), folder, is_private, since - submissions.CLOCK_SKEW)
        self._found: dict[str, list[JobStatus]] = {}
        self._passed_over: set[str] = set()

    def look(self, *, counts: bool = True) -> None:
        sent = self.scheduler.sent_from(self._origin)
        recorded = [submission.job for submission in self.root.submissions()]
        for job_id in sorted(set(sent) - {job.id for job in recorded} - self._passed_over):
            if job_id in self._found:
                self._refresh(job_id)
                continue
            statuses = [status for status in self.scheduler.lookup(job_id) if not status.was_rejected]
            is_stray = bool(statuses) and not any(_is_on_record(status, recorded) for status in statuses)
            if is_stray:
                self._tell(job_id, counts=counts and sent[job_id] and statuses[0].batch)
            if is_stray and sent[job_id]:
                self._found[job_id] = statuses
            else:
                self._passed_over.add(job_id)

    def outcome(self, pause: Pause, *, must_pass: bool) -> Verdict | None:
        """For a command that has passed: the first failure among its stray batch jobs, once those have ended."""
        try:
            self.look()
        except Unreachable as error:
            messages.warn("cannot check whether any job was submitted past aicrun's shims.", str(error))
        wait, due = Wait("the jobs that went past the shims"), 0.25
        while going_on := [job_id for job_id in self._found if self._goes_on(job_id)]:
            pause(0.1)
            wait.tick()
            if time.monotonic() - wait.began > due:
                due += min(due, _SLOWEST_POLL)
                with trace.ignoring(Unreachable):
                    for job_id in going_on:
                        self._refresh(job_id)
        counted = []
        for status in sorted(self._ended(), key=lambda status: status.can_never_run):
            failure = judge.of_submitted(judge.of_allocation(status))
            # The script's own scancel is as unseen as its sbatch, and srun has told it of a failure.
            if failure.code and must_pass and status.batch and failure.source != "cancel":
                counted.append(failure)
            elif failure.code:
                messages.warn(f"{failure.reason}. That does not count (job {failure.job}).")
        self.tell_of_live()
        return judge.fold(counted) if counted else None

    def tell_of_live(self) -> None:
        if live := [job_id for job_id, statuses in self._found.items() if not all(map(_is_over, statuses))]:
            messages.warn(f"not cancelled, since nothing proves it this run's: job {', '.join(live)}.")

    def _ended(self) -> list[JobStatus]:
        """Without the branches that were not taken. A failure that has kept a job from running counts by itself."""
        statuses = (status for statuses in self._found.values() for status in statuses)
        return [s for s in statuses if (_is_over(s) or judge.is_stuck(s)) and "afternotok" not in s.dependency]

    def _goes_on(self, job_id: str) -> bool:
        return any(s.batch and not (_is_over(s) or self._never_ends(job_id)) for s in self._found[job_id])

    def _never_ends(self, job_id: str, asking: tuple[str, ...] = ()) -> bool:
        def is_blocked(status: JobStatus) -> bool:
            return Dependency.parse(status.dependency).is_blocked(
                lambda other: self._never_ends(other, (*asking, job_id))
            )

        live = [status for status in self._found.get(job_id, ()) if not _is_over(status)]
        return bool(live) and job_id not in asking and all(judge.is_stuck(s) or is_blocked(s) for s in live)

    def _refresh(self, job_id: str) -> None:
        known = self._found[job_id]
        if not all(map(_is_over, known)):
            forgotten = {status.id: status if status.final else status._replace(state="UNKNOWN") for status in known}
            self._found[job_id] = list((forgotten | {s.id: s for s in self.scheduler.lookup(job_id)}).values())

    def _tell(self, job_id: str, *, counts: bool) -> None:
        if not self.root.marked(f"stray-{job_id}"):
            self.root.mark(f"stray-{job_id}")
            what = "It is waited for and counts." if counts else "It is neither waited for nor counted."
            messages.warn(
                f"job {job_id} came from here, but was submitted past aicrun's shims and may not be fenced. {what}",
                "If it is this run's, call sbatch, srun and salloc by name, and add to PATH at its end.",
            )


def _is_on_record(status: JobStatus, recorded: list[Job]) -> bool:
    """In this run's, or by its tag or script in another's."""
    marks = f"{tag('[0-9a-f]{16}')}|/scripts/[0-9a-f]{{16}}"
    return any(map(status.is_of, recorded)) or bool(
        re.search(marks, f"{status.name} {status.comment} {status.command}")
    )


def _is_over(status: JobStatus) -> bool:
    return status.final or status.state == "UNKNOWN"
