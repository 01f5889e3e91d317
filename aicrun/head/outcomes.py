"""The rule for submitted jobs: one that failed fails the run, unless the script cancelled it or it was never to run."""

import re
from collections.abc import Callable
from typing import NamedTuple

from aicrun import messages
from aicrun.head.follower import Follower
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import judge, submissions

_NEEDS_SUCCESS = ("afterok", "aftercorr")


class Dependency(NamedTuple):
    """As in `afterok:12:13,afternotok:14`, where ? in place of the comma means that one condition is enough."""

    conditions: tuple[tuple[str, str], ...]  # the kind, and a job's id
    any_will_do: bool

    @staticmethod
    def parse(spec: str) -> "Dependency":
        conditions = []
        for part in re.split("[,?]", spec.lower()):
            kind, *jobs = f"afterany:{part}".split(":") if part[:1].isdigit() else part.split(":")
            conditions += [(kind, re.split("[+_]", job)[0]) for job in jobs]
        return Dependency(tuple(conditions), "?" in spec)

    def is_blocked(self, never_ends: Callable[[str], bool]) -> bool:
        """Slurm leaves a job waiting for ever behind one that itself can never run."""
        blocked = [never_ends(job) for _, job in self.conditions]
        return bool(blocked) and (all(blocked) if self.any_will_do else any(blocked))

    def is_untaken_branch(self, has_passed: Callable[[str], bool], is_untaken: Callable[[str], bool]) -> bool:
        """For a job that can never run: whether that is only because nothing has failed."""
        needed = [job for kind, job in self.conditions if kind in _NEEDS_SUCCESS]
        awaits_failure = any(kind == "afternotok" for kind, _ in self.conditions) or any(map(is_untaken, needed))
        follows_only_such = bool(self.conditions) and all(is_untaken(job) for _, job in self.conditions)
        return (awaits_failure or follows_only_such) and all(has_passed(job) or is_untaken(job) for job in needed)


class Tally:
    """Applies the rule once the command has ended, when all that it has done is on file.

    It is given all the run's submitted jobs, since one may depend on any other.
    """

    def __init__(self, record: Record, followers: list[Follower]) -> None:
        self.record = record
        self._by_id = {job_id: f for f in followers for job_id in (f.job_id, *f.statuses) if not f.submission.rejected}

    def have_ended(self, followers: list[Follower]) -> bool:
        """Tell whether none of these is left to wait for."""
        for follower in followers:
            if not follower.verdict and _dependency(follower).is_blocked(self._never_ends):
                follower.give_up()
        return all(follower.verdict or follower.only_holds_nodes for follower in followers)

    def failures(self, followers: list[Follower]) -> list[Verdict]:
        """Return the failures that count, with the causes before what they have kept from running. Name the others."""
        found = []
        for follower in sorted(followers, key=lambda follower: (follower.can_never_run, follower.submission.sent)):
            verdict = follower.verdict or (follower.judged() if follower.exit else None)
            if not (verdict and verdict.code):
                continue
            if self._is_untaken(follower.job_id):
                messages.note(f"job {follower.job_id} does not count: it was to run only after a failure")
            elif failure := self._unless_cancelled(follower, verdict):
                found.append(judge.of_submitted(failure))
            elif follower.job_id:
                messages.note(f"job {follower.job_id} does not count: the script has cancelled it")
        return found

    def _unless_cancelled(self, follower: Follower, verdict: Verdict) -> Verdict | None:
        """Return what is left of the failure without the tasks that the script itself has ended."""
        if follower.exit and follower.exit.killed_by_script:
            return None
        cancels = submissions.cancels_of(self.record, follower.submission.job.token)
        if not (cancels and follower.task_verdicts):
            return verdict
        others = [task for task in follower.task_verdicts if not any(cancel.explains(task) for cancel in cancels)]
        excused = len(follower.task_verdicts) - len(others) + sum(cancel.unstarted for cancel in cancels)
        expected = follower.submission.tasks - excused
        if not others and expected <= 0:
            return None
        verdict = judge.of_tasks(others, expected, follower.job_id)
        return verdict if verdict.code else None

    def _never_ends(self, job_id: str) -> bool:
        follower = self._by_id.get(job_id)
        return bool(follower and follower.verdict and follower.can_never_run and not follower.finished)

    def _has_passed(self, job_id: str) -> bool:
        follower = self._by_id.get(job_id)
        return bool(follower and follower.statuses and all(s.state == "COMPLETED" for s in follower.statuses.values()))

    def _is_untaken(self, job_id: str, asking: tuple[str, ...] = ()) -> bool:
        follower = self._by_id.get(job_id)
        if follower is None or not follower.can_never_run or job_id in asking:
            return False
        return _dependency(follower).is_untaken_branch(
            self._has_passed, lambda other: self._is_untaken(other, (*asking, job_id))
        )


def _dependency(follower: Follower) -> Dependency:
    return Dependency.parse(follower.submission.dependency)
