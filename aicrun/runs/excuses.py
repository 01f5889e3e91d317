"""When a failed job of the command's does not fail the run. Each reason has to be true of that very job."""

import re
from collections.abc import Callable
from typing import NamedTuple

from aicrun.records.record import Record
from aicrun.records.verdict import Verdict

_NEEDS_SUCCESS = ("afterok", "aftercorr")


class Cancel(NamedTuple):
    """What one scancel of the script's did to one submission."""

    jobs: tuple[str, ...] = ()  # that were live before it, and on their way out after it
    unstarted: int = 0  # further tasks of an array, which leave no record
    signal: int = 0  # that it sent in place of a cancel
    signalled: tuple[str, ...] = ()

    def explains(self, verdict: Verdict) -> bool:
        if verdict.state.startswith("CANCELLED"):
            return verdict.job in self.jobs
        return verdict.job in self.signalled and verdict.code == 128 + self.signal


def cancels_of(root: Record, token: str) -> list[Cancel]:
    return root.read_all(f"cancels-{token}", Cancel)


def note_cancel(root: Record, token: str, cancel: Cancel, name: str) -> None:
    root.write(f"cancels-{token}/{name}", cancel)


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
