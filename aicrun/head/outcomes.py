"""The rule for submitted jobs: one that failed fails the run, unless the script cancelled it or it was never to run.

The shims put on file what the script has done, and the followers learn how the jobs have ended. Only here are the two
compared, and nothing here does I/O.
"""

import math
import re
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from aicrun.records.verdict import Verdict
from aicrun.runs import judge
from aicrun.runs.submissions import Cancel
from aicrun.schedulers.base import JobStatus

CANCELLED, NEVER_TO_RUN = "the script has cancelled it", "it was to run only after a failure"
_NEEDS_SUCCESS = ("afterok", "aftercorr")


class Outcome(NamedTuple):
    """What is known of one job that the command has submitted, or of one run that it has started."""

    id: str
    verdict: Verdict | None  # None while it waits or runs
    statuses: Sequence[JobStatus] = ()
    tasks: Sequence[Verdict] = ()  # of each status that has a script
    array_size: int = 0
    dependency: str = ""
    cancels: Sequence[Cancel] = ()  # by the script's scancel
    is_killed_by_script: bool = False  # its srun, its salloc or the nested run
    sent: float = math.inf

    @property
    def ids(self) -> set[str]:
        return {self.id, *(status.id for status in self.statuses)}

    @property
    def can_never_run(self) -> bool:
        return bool(self.statuses) and all(status.can_never_run for status in self.statuses)

    @property
    def has_passed(self) -> bool:
        return bool(self.statuses) and all(status.state == "COMPLETED" for status in self.statuses)


class Ruling(NamedTuple):
    failures: list[Verdict]  # the causes come before what they have kept from running
    excused: list[tuple[str, str]]  # a job's id, and why it does not count


def weigh(jobs: Iterable[Outcome], everything: Sequence[Outcome]) -> Ruling:
    """Apply the rule to these jobs. `everything` is all the run's, since one may depend on any other."""
    never_to_run, ruling = _never_to_run(everything), Ruling([], [])
    for job in sorted(jobs, key=lambda job: (job.can_never_run, job.sent)):
        if not (job.verdict and job.verdict.code):
            continue
        if job.can_never_run and job.id in never_to_run:
            ruling.excused.append((job.id, NEVER_TO_RUN))
        elif failure := _unless_cancelled(job, job.verdict):
            ruling.failures.append(failure)
        elif job.id:
            ruling.excused.append((job.id, CANCELLED))
    return ruling


def _unless_cancelled(job: Outcome, verdict: Verdict) -> Verdict | None:
    """Return what is left of the failure without the tasks that the script itself has ended."""
    if job.is_killed_by_script:
        return None
    if not (job.cancels and job.tasks):
        return verdict
    others = [task for task in job.tasks if not any(_explains(cancel, task) for cancel in job.cancels)]
    excused = len(job.tasks) - len(others) + sum(cancel.unstarted for cancel in job.cancels)
    expected = job.array_size - excused
    if not others and expected <= 0:
        return None
    verdict = judge.of_tasks(others, expected, job.id)
    return verdict if verdict.code else None


def _explains(cancel: Cancel, task: Verdict) -> bool:
    """Tell whether the task has ended in the very way that this scancel would end it."""
    if task.state.startswith("CANCELLED"):
        return task.job in cancel.jobs
    return task.job in cancel.signalled and task.code == 128 + cancel.signal


def _never_to_run(jobs: Sequence[Outcome]) -> set[str]:
    """Return the ids of the jobs that can never run only because nothing has failed, and of those behind them."""
    passed = {job_id for job in jobs if job.has_passed for job_id in job.ids}
    stuck = {job_id: Dependency.parse(job.dependency) for job in jobs if job.can_never_run for job_id in job.ids}
    found: set[str] = set()
    while more := {job_id for job_id in stuck.keys() - found if stuck[job_id].is_untaken_branch(passed, found)}:
        found |= more
    return found


class Dependency(NamedTuple):
    """A job's --dependency, as in `afterok:12:13,afternotok:14`. With ? for the comma, one condition is enough."""

    conditions: tuple[tuple[str, str], ...]  # the kind, and a job's id
    any_will_do: bool

    @staticmethod
    def parse(spec: str) -> "Dependency":
        conditions = []
        for part in re.split("[,?]", spec.lower()):
            kind, *jobs = f"afterany:{part}".split(":") if part[:1].isdigit() else part.split(":")
            conditions += [(kind, re.split("[+_]", job)[0]) for job in jobs]
        return Dependency(tuple(conditions), "?" in spec)

    def is_blocked(self, never_ending: Container[str]) -> bool:
        """Tell whether it waits for ever, as Slurm lets a job do behind one that itself can never run."""
        blocked = [job in never_ending for _, job in self.conditions]
        return bool(blocked) and (all(blocked) if self.any_will_do else any(blocked))

    def is_untaken_branch(self, passed: set[str], untaken: set[str]) -> bool:
        """Tell whether it needs a failure, or follows jobs that did, and would be met otherwise."""
        needed = {job for kind, job in self.conditions if kind in _NEEDS_SUCCESS}
        awaits_failure = any(kind == "afternotok" for kind, _ in self.conditions) or bool(needed & untaken)
        follows_only_such = bool(self.conditions) and all(job in untaken for _, job in self.conditions)
        return (awaits_failure or follows_only_such) and needed <= passed | untaken
