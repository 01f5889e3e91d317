"""All the jobs of a run: the main one, and those that its command submits. Together they give one verdict."""

import functools
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from aicrun import messages, text, trace
from aicrun.errors import Unreachable
from aicrun.head.follower import Follower
from aicrun.head.outcomes import Tally
from aicrun.head.poller import Poller
from aicrun.records import nfs
from aicrun.records.identity import Job, Process
from aicrun.records.record import Record, Submission
from aicrun.records.verdict import Verdict
from aicrun.runs import judge, submissions
from aicrun.runs.plan import Plan
from aicrun.runs.submissions import StepJobs
from aicrun.runs.world import World
from aicrun.schedulers.base import JobStatus, Origin, Scheduler, tag
from aicrun.worktrees import worktree

# MOVED:
# Finding the jobs that a run has submitted past the shims: by a full path, another PATH, or a library.
#
# Slurm notes the Unix session that a job was sent from, and each command and job script has one to itself. Any
# scheduler
# notes the directory. That is enough to wait for such a job and count it, but it is no proof that would allow a cancel.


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


class _InnerRun(NamedTuple):
    """An `aicrun submit` or `run` that a command has started. It counts as one of that command's jobs."""

    record: str


class Jobs:
    """A follower for each submission of the present attempt."""

    def __init__(self, record: Record, plan: Plan, world: World) -> None:
        self.record, self.plan, self.world = record, plan, world
        self._strays = Strays(record, plan, world)
        self._answered: set[str] = set()  # steps
        self._failures: list[Verdict] = []
        self._by_token: dict[str, Follower] = {}
        self._replaced: Collection[str] = ()
        self._main_ended = False
        self._census = Poller(world.clock)
        self._clock_offset = world.clock.now() - nfs.now(record.path)

    @property
    def followers(self) -> list[Follower]:
        return list(self._by_token.values())

    @property
    def main(self) -> Follower | None:
        return next((follower for follower in self.followers if follower.submission.is_main), None)

    @property
    def due(self) -> float:
        """When there is something to do, though the record has not changed."""
        return min([self._strays.due, *(min(follower.due, follower.scripts.due) for follower in self._undecided)])

    @property
    def overdue_at(self) -> float:
        """When the first of those that wait will have used up its --queue-timeout."""
        limit = self.world.settings.queue_timeout or math.inf
        return min((follower.began + limit for follower in self._waiting()), default=math.inf)

    def prepare(self) -> None:
        """Put on file what has to be there before the first job is submitted."""
        self._strays.note_earlier_jobs()
        if self.plan.within and self.plan.kind != "alloc":
            with trace.ignoring(OSError):
                Record(Path(self.plan.within)).write(f"runs/{self.plan.token}", _InnerRun(str(self.record.path)))

    def forget(self, replaced: Collection[str]) -> None:
        """The submissions of earlier attempts, by token."""
        self._by_token, self._replaced, self._main_ended = {}, replaced, False
        self._failures, self._strays.followers = [], []

    def update(self) -> None:
        """Takes up the submissions that are new. A shim writes one again as it learns what identifies the job."""
        for token in self.record.submission_tokens():
            known = self._by_token.get(token)
            if token in self._replaced or (known and (known.submission.job.submitted or known.verdict)):
                continue
            submission = self.record.submission(token)
            if submission is None or (submission.rejected and submission.is_main):
                self._by_token.pop(token, None)
            elif known and not submission.rejected:
                known.submission = submission
            else:
                self._by_token[token] = Follower(self.record, submission, self.world, self._began(submission))

    def look_at_scripts(self, followers: list[Follower]) -> None:
        by_submission = defaultdict(list)
        for script in self.record.scripts():
            by_submission[script.header.parent].append(script)
        for follower in followers:
            follower.look_at(by_submission[follower.submission.job.token])

    def advance(self) -> Verdict | None:
        """The run's verdict, once it has one."""
        if self.world.clock.now() >= self._strays.due:
            with trace.ignoring(Unreachable):
                self._strays.look(self.followers)
        self._advance_each(self._census.take)
        if self.plan.kind == "alloc":
            self._answer_steps()
        main = self.main
        if main is None or main.verdict is None:
            return None
        if not self._main_ended:
            self._main_ended = True
            self._catch_up()
        if main.verdict.code:
            return main.verdict if self.plan.command_decides else self._blame(main.verdict)
        if not self._have_ended(lambda: self._others):
            return None
        self._failures = self._tally().failures(self._submitted_by("")) + _failed_runs(main)
        if self.plan.command_decides:
            return main.verdict
        if self._failures and any(follower.exit and follower.exit.code for follower in self._others):
            messages.note("the command went on after a failure. If that is meant, pass --ignore-job-failures")
        return judge.fold([main.verdict, *self._failures])

    def other_failures(self, verdict: Verdict) -> list[Verdict]:
        """Those that have not decided the run, once it is over."""
        if not (self._main_ended and self.main and self.main.verdict):
            return []
        if not verdict.code:
            return self._failures
        found = self._failures_so_far() if self.main.verdict.code else self._failures
        # A job that never ran is no news beside the failure that is to blame.
        return [one for one in found if one.node and (one.job, one.source) != (verdict.job, verdict.source)]

    def tell_of_strays(self, verdict: Verdict) -> None:
        """Name the jobs past the shims that the run leaves behind."""
        if verdict.code and self.plan.kind == "run":  # it may have ended before any look
            with trace.ignoring(Unreachable):
                self._strays.look(self.followers)
        self._strays.tell_of_live()

    def out_of_time(self) -> Verdict | None:
        main = self.main
        return main.out_of_time() if main and main.submission.via == "submit" else None

    def overdue(self) -> Verdict | None:
        """For a job that has waited beyond --queue-timeout."""
        limit = self.world.settings.queue_timeout
        if not limit:
            return None
        for follower in self._waiting():
            if self.world.clock.now() - follower.began >= limit:
                follower.refresh()
                if reason := follower.waiting_for():
                    waited = f"the job waited {text.duration(limit)}, its --queue-timeout"
                    return Verdict.timed_out(f"{waited} (reason: {reason})")
        return None

    def _waiting(self) -> list[Follower]:
        return [follower for follower in self.followers if not follower.verdict and follower.waiting_for()]

    def placed(self, verdict: Verdict) -> Verdict:
        """Say where it ran and where the log is, also for a run that was cut short."""
        main = self.main
        if main is None:
            return verdict
        if main.submission.via == "run" and verdict.job == main.job_id:
            verdict = verdict._replace(job="", state="")  # the command's local job is a detail
        elif main.submission.via == "submit" and not verdict.job:
            main.refresh()
            seen = main.judged() if main.statuses else verdict
            where = {name: getattr(seen, name) for name in ("job", "state", "node", "gpus", "log", "command_code")}
            verdict = verdict._replace(**where)
        return verdict

    def _began(self, submission: Submission) -> float:
        """On our own clock, though an earlier session on another host may have submitted it."""
        now = self.world.clock.now()
        return min(submission.filed + self._clock_offset, now) if submission.filed else now

    def _advance_each(self, take_census: Callable[[list[Follower]], None]) -> None:
        self.update()
        undecided = self._undecided
        self.look_at_scripts(undecided)
        take_census(undecided)
        for follower in undecided:
            if not follower.verdict:
                follower.advance()

    def _catch_up(self) -> None:
        """With what the command did in its last moment, such as to submit one more job."""
        with nfs.tick(by_writing=True):
            self._advance_each(self._census.take_at_once)

    def _have_ended(self, jobs: Callable[[], list[Follower]]) -> bool:
        """Tell whether these jobs have ended, and with them any that were submitted in their last moment."""
        if not self._tally().have_ended(jobs()):
            return False
        try:
            self._strays.look(self.followers)
        except Unreachable as error:
            messages.warn("cannot check whether any job was submitted past aicrun's shims.", str(error))
        if jobs():
            self._catch_up()
        return self._tally().have_ended(jobs())

    def _answer_steps(self) -> None:
        """Tell each step whose command has passed how its jobs have ended."""
        for step in {follower.submission.step for follower in self._others} - self._answered - {""}:
            jobs = functools.partial(self._submitted_by, step)
            if self.record.marked(f"passed-{step}") and self._have_ended(jobs):
                failures = [] if self.plan.command_decides else self._tally().failures(jobs())
                self.record.write(f"step-jobs/{step}", StepJobs(judge.fold(failures) if failures else None))
                self._answered.add(step)

    def _failures_so_far(self) -> list[Verdict]:
        """Return what the jobs of a command that has failed had come to. The rest have been cancelled since."""
        found = []
        for follower in self._others:
            follower.look_for_exit()
            if not follower.verdict and follower.exit and follower.exit.code:
                follower.refresh()
                if follower.statuses and all(status.final for status in follower.statuses.values()):
                    follower.verdict = follower.judged()
            if follower.verdict and follower.verdict.code and follower.verdict.source != "cancel":
                found.append(judge.of_submitted(follower.verdict))
        return found

    @property
    def _undecided(self) -> list[Follower]:
        return [follower for follower in (*self.followers, *self._strays.followers) if not follower.verdict]

    @property
    def _others(self) -> list[Follower]:
        return [follower for follower in (*self.followers, *self._strays.followers) if not follower.submission.is_main]

    def _submitted_by(self, step: str) -> list[Follower]:
        return [follower for follower in self._others if follower.submission.step == step]

    def _tally(self) -> Tally:
        return Tally(self.record, self._others)

    def _blame(self, verdict: Verdict) -> Verdict:
        """A failed command may only have passed on the failure of a job or task."""
        if verdict.source != "command":
            return verdict
        failures = [follower.verdict for follower in self._others if follower.verdict and follower.verdict.code]
        for task in self.record.tasks():
            own = task.verdict()
            if own and own.source == "health" and task.header.token not in self._replaced:
                failures.append(own)
        return judge.passed_on(verdict, failures) or verdict


def _failed_runs(main: Follower) -> list[Verdict]:
    """Return the failures of the runs that the command has started. It may have cancelled some of them itself."""
    found = []
    for script in main.scripts.records:
        for inner in script.read_all("runs", _InnerRun):
            run = Record(Path(inner.record))
            if (verdict := run.verdict()) and verdict.code and not (verdict.source == "cancel" and run.cancellation()):
                found.append(verdict._replace(reason=f"run {run.key}: {verdict.reason}"))
    return found
