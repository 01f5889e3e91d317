"""Finding the jobs that a run has submitted past the shims: by a full path, another PATH, or a library.

Slurm notes the Unix session that a job was sent from, and each command and job script has one to itself. Any scheduler
notes the directory. That is enough to wait for such a job and count it, but it is no proof that would allow a cancel.
"""

import math
import os
import re
from typing import NamedTuple

from aicrun import messages, trace
from aicrun.errors import Unreachable
from aicrun.head.follower import Follower
from aicrun.records.identity import Job, Process
from aicrun.records.record import Record, Submission
from aicrun.runs import submissions
from aicrun.runs.plan import Plan
from aicrun.runs.world import World
from aicrun.schedulers.base import JobStatus, Origin, Scheduler, tag
from aicrun.worktrees import worktree

_LOOK_EVERY = 60  # well inside the 300 s for which Slurm remembers an ended job


class _Earlier(NamedTuple):
    jobs: tuple[str, ...] = ()


class Strays:
    """Gives each such job a follower like any other's. None is put on file, so no teardown ever cancels one."""

    def __init__(self, record: Record, plan: Plan, world: World) -> None:
        self.record, self.plan, self.world = record, plan, world
        self.followers: list[Follower] = []
        self.due = math.inf if plan.kind == "alloc" else world.clock.now() + _LOOK_EVERY
        self._seen = set((record.try_read("earlier", _Earlier) or _Earlier()).jobs)

    def note_earlier_jobs(self) -> None:
        """Set aside what was sent from the directory just before the run, where the directory is all that tells."""
        scheduler = self.world.scheduler()
        if self._goes_by_directory(scheduler):
            with trace.ignoring(Unreachable):
                self._seen |= scheduler.sent_from(self._origin([], self.world.clock.wall())).keys()
                self.record.write("earlier", _Earlier(tuple(self._seen)))

    def look(self, ours: list[Follower]) -> None:
        """Follow any that are new. `ours` are the jobs on file. Raises Unreachable."""
        if self.plan.kind == "alloc":  # each step would have to wait for the scheduler
            return
        self.due = self.world.clock.now() + _LOOK_EVERY
        if not any(follower.scripts.records for follower in ours):
            return
        scheduler = self.world.scheduler()
        sent = scheduler.sent_from(self._origin(ours, min(follower.submission.sent for follower in ours)))
        for job_id in sorted(sent.keys() - self._seen - {follower.job_id for follower in ours}):
            is_ours = sent[job_id] or self._goes_by_directory(scheduler)
            statuses = scheduler.lookup(job_id) if is_ours or self.plan.kind == "run" else []
            if statuses and not self._is_on_record(statuses[0]):
                self._tell(job_id, counts=is_ours)
                if is_ours:
                    self._follow(job_id, statuses[0], scheduler)
            self._seen.add(job_id)

    def tell_of_live(self) -> None:
        if live := [follower.job_id for follower in self.followers if not follower.finished]:
            messages.warn(f"not cancelled, since nothing proves it this run's: job {', '.join(live)}.")

    def _goes_by_directory(self, scheduler: Scheduler) -> bool:
        """SPUR notes no session. There a job of the user's that is sent from the command's directory is the run's."""
        return scheduler.name == "spur" and self.plan.kind == "run"

    def _origin(self, ours: list[Follower], since: float) -> Origin:
        scripts = (script for follower in ours for script in follower.scripts.records)
        sessions = {
            (script.header.creator.host, session) for script in scripts if (session := script.progress().session)
        }
        tree = worktree.of(self.record)
        folder = os.path.realpath(tree.checkout if tree else self.plan.cwd)
        return Origin(sessions, folder, is_private=tree is not None, since=since - submissions.CLOCK_SKEW)

    def _is_on_record(self, status: JobStatus) -> bool:
        """Tell whether the job is in this run's record, or by its tag or script in another's."""
        marks = f"{tag('[0-9a-f]{16}')}|/scripts/[0-9a-f]{{16}}"
        is_marked = re.search(marks, f"{status.name} {status.comment} {status.command}")
        # Two jobs may have one name and be sent in the same second, so the id must agree too.
        jobs = (one.job for one in self.record.submissions() if one.job.id in ("", status.id, status.array))
        return bool(is_marked) or any(map(status.is_of, jobs))

    def _follow(self, job_id: str, status: JobStatus, scheduler: Scheduler) -> None:
        job = status.identifying(
            Job(scheduler.name, scheduler.cluster, job_id, status.user, submissions.stray_token(job_id))
        )
        clock = self.world.clock
        submission = Submission(job, "stray", Process.current(), sent=clock.wall(), dependency=status.dependency)
        self.followers.append(Follower(self.record, submission, self.world, clock.now()))

    def _tell(self, job_id: str, *, counts: bool) -> None:
        if not self.record.marked(submissions.stray_token(job_id)):
            self.record.mark(submissions.stray_token(job_id))
            what = "It is waited for and counts." if counts else "It is neither waited for nor counted."
            messages.warn(
                f"job {job_id} came from here, but was submitted past aicrun's shims and may not be fenced. {what}",
                "If it is this run's, call sbatch, srun and salloc by name, and add to PATH at its end.",
            )
