"""When the session asks the scheduler about its jobs. The whole schedule is here.

A job's exec says in the record that it lives and when it ends, so questions are frequent only round those moments:

    the job is new                     after 0.5 s
    its exec ends or falls silent      at once, and so when the script's call ends
    its exec pulses                    every 20 s
    otherwise                          after 1.5 times the last delay, up to 20 s
    an answer has left a doubt         at least as often as _IN_DOUBT says
    the scheduler has called it ended  never again; its files are looked for every second

The 20 s are 3 s for a job without an exec. For an array they are at most a third of the controller's memory.

Where several jobs only wait or run, one overview answers for all of them, and the next comes no sooner than 0.25 s
for each job, or 10 s. Whatever else it shows leads to a full lookup, and only that to a verdict.

The search for jobs that have passed the shims by is made every 60 s. When the command or a step ends, that search and
all questions are brought forward. A report or a time-out that must not rest on an old answer asks once, out of turn.
"""

import functools
import math
from collections import defaultdict

from aicrun.clock import Clock, Timer
from aicrun.errors import Unreachable
from aicrun.head.follower import Doubt, Follower
from aicrun.records.record import Record
from aicrun.schedulers.base import Overview, in_overview

_FIRST_QUESTION, _FIRST_DELAY, _HURRIED = 0.5, 0.25, 0.02
_SLOWEST, _SEARCH_EVERY = 20, 60  # well inside the 300 s for which Slurm remembers an ended job
_WITHOUT_EXEC = 3
_IN_DOUBT: dict[Doubt, float] = {"not found": 0.5, "id unproven": 2, "forgotten": 2, "no answer": 3}
_REST_PER_JOB, _LONGEST_REST = 0.25, 10
_LOOK_FOR_FILES = 1  # each look writes to the file server


class _Schedule:
    """The time of the next question about one job."""

    def __init__(self, follower: Follower) -> None:
        self.follower, self.clock = follower, follower.clock
        self.due, self.delay = follower.began + _FIRST_QUESTION, _FIRST_DELAY

    @property
    def is_due(self) -> bool:
        return self.clock.now() >= self.due

    @property
    def is_routine(self) -> bool:
        """Whether the next question is only if the job still waits or runs, which an overview can answer."""
        follower, submission = self.follower, self.follower.submission
        if follower.has_ended or self.delay < _FIRST_DELAY or submission.is_main or submission.in_container:
            return False
        return in_overview(follower.scheduler, submission.job)

    def hurry(self, after: float = 0) -> None:
        self.due, self.delay = self.clock.now() + after, _HURRIED

    def relax(self) -> None:
        self.due, self.delay = self.clock.now() + self._slowest, self._slowest

    def back_off(self) -> None:
        """Plan the question that follows the one which has just been asked."""
        follower = self.follower
        if follower.scripts.are_pulsing:
            self.relax()
            return
        limit = _IN_DOUBT[follower.doubt] if follower.doubt else math.inf
        self.delay = min(min(self.delay, limit) * 1.5, self._slowest)
        self.due = self.clock.now() + self.delay

    @functools.cached_property
    def _slowest(self) -> float:
        """A task of an array ends with no question of its own, and must be seen before the controller forgets it."""
        submission = self.follower.submission
        if submission.in_container:
            return _WITHOUT_EXEC
        return min(_SLOWEST, self.follower.scheduler.min_job_age() / 3) if submission.job.array else _SLOWEST


class Poller:
    """The one place from which followers are told to ask the scheduler."""

    def __init__(self, record: Record, clock: Clock, *, searches: bool) -> None:
        self.record, self.clock = record, clock
        self._schedules: dict[Follower, _Schedule] = {}
        self._overview_at = 0.0
        self._search = Timer(_SEARCH_EVERY if searches else math.inf, clock)

    def is_search_due(self) -> bool:
        return self._search.is_due()

    def note_search(self) -> None:
        self._search.restart()

    def due(self, followers: list[Follower]) -> float:
        """Return when there is next something to do for these, though the record has not changed."""
        times = (min(self._schedule(follower).due, follower.scripts.silent_at) for follower in followers)
        return min([self._search.due, *times])

    def read(self, followers: list[Follower]) -> None:
        """Read what the record says of these jobs, and move their next questions accordingly."""
        by_submission = defaultdict(list)
        for script in self.record.scripts():
            by_submission[script.header.parent].append(script)
        for follower in followers:
            news = follower.read(by_submission[follower.submission.job.token])
            if news == "ending":  # its exec has yet to exit, and its node to report that
                self._schedule(follower).hurry(after=_HURRIED)
            elif news == "ended":  # a session that adopts the run must learn that before it looks at its time limit
                self._schedule(follower).hurry()
            elif news == "running":
                self._schedule(follower).relax()

    def poll(self, followers: list[Follower], *, at_once: bool = False) -> None:
        """Ask about those of the jobs that are due, or with `at_once` about all, and judge those that have ended."""
        self.read(followers)
        jobs = list(map(self._schedule, followers))
        shared = _sharing_an_overview(jobs)
        if at_once:
            if shared:
                self._ask_together(shared)
            for job in jobs:
                if job.is_due or job not in shared:  # it may be ending, so the slow pace must not go on
                    job.hurry()
        elif any(job.is_due for job in shared):
            if self.clock.now() >= self._overview_at:
                self._ask_together(shared)
            else:
                for job in shared:
                    job.due = max(job.due, self._overview_at)
        for job in jobs:
            if job.is_due and not job.follower.verdict:
                self._ask_alone(job)

    def _schedule(self, follower: Follower) -> _Schedule:
        return self._schedules.setdefault(follower, _Schedule(follower))

    def _ask_alone(self, job: _Schedule) -> None:
        follower = job.follower
        if not follower.has_ended:
            follower.ask()
        if follower.has_ended:
            job.due = self.clock.now() + _LOOK_FOR_FILES
            follower.judge_if_reported()
        else:
            job.back_off()

    def _ask_together(self, jobs: list[_Schedule]) -> None:
        """Ask for one overview. The jobs of which that does not tell enough are due afterwards."""
        try:
            seen = Overview(jobs[0].follower.scheduler)
        except Unreachable:
            self._check_for_silence(jobs)
        else:
            for job in jobs:
                if job.follower.take_overview(seen):
                    job.back_off()
                else:
                    job.due = self.clock.now()
        self._overview_at = self.clock.now() + min(len(jobs) * _REST_PER_JOB, _LONGEST_REST)

    def _check_for_silence(self, jobs: list[_Schedule]) -> None:
        """Ask about one job for all. A site may forbid only the overview, or the controller may be down."""
        first = jobs[0].follower
        try:
            first.scheduler.status(first.submission.job)
        except Unreachable as error:
            for job in jobs:
                job.follower.take_silence(error, self.clock.now(), warns=job.follower is first)
                job.back_off()


def _sharing_an_overview(jobs: list[_Schedule]) -> list[_Schedule]:
    """Return those that one overview can serve. For a single job, its own question is cheaper."""
    routine = [job for job in jobs if job.is_routine]
    shared = [job for job in routine if job.follower.scheduler.name == routine[0].follower.scheduler.name]
    return shared if len(shared) > 1 else []
