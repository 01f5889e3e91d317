"""All the jobs of a run: the main one, and those that its command submits. Together they give one verdict."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from aicrun import messages, text, trace
from aicrun.errors import Unreachable
from aicrun.head.census import Census
from aicrun.head.follower import Follower
from aicrun.head.strays import Strays
from aicrun.head.tally import Tally
from aicrun.records import nfs
from aicrun.records.record import Record, Submission
from aicrun.records.verdict import Verdict
from aicrun.runs import judge
from aicrun.runs.plan import Plan
from aicrun.runs.submissions import StepJobs
from aicrun.runs.world import World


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
        self._census = Census(world.clock)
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
