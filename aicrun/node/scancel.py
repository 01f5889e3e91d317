"""A script's scancel, with what it has done to each of the run's jobs put on file.

That is the proof by which `head/outcomes.py` excuses a job that the script itself has ended, such as a server.
"""

import re
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from aicrun import options, programs, text, trace
from aicrun.errors import AicrunError, Unreachable
from aicrun.options import Grammar, Option
from aicrun.records.identity import Job
from aicrun.records.record import Record, Submission
from aicrun.runs import submissions
from aicrun.schedulers import batch
from aicrun.schedulers.base import JobStatus, Scheduler

SCANCEL = Grammar(
    "scancel",
    valued="""A|account M|cluster|clusters jobname|n|name p|partition q|qos R|reservation sibling s|signal t|state
        u|user wckey w|nodelist controller""",
    flags="b|batch ctld c|cron f|full help H|hurry i|interactive me Q|quiet usage v|verbose V|version",
    getopt=True,
)
_STATES = {"PD": "PENDING", "R": "RUNNING", "S": "SUSPENDED"}
_FILTERS = ("account", "nodelist", "partition", "qos", "reservation", "user", "wckey")
_ALSO_BY_VARIABLE = ("account", "interactive", "name", "partition", "qos", "state", "user", "wckey")
_UNTRACEABLE = ("clusters", "interactive", "sibling")  # with these, squeue cannot tell whom a signal reaches
_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGKILL}


class _Selection(NamedTuple):
    """Which jobs a call is meant for, as far as its words and a job's status can tell."""

    named: list[str]  # such as 12, 12_3 or 12_[1-4]
    name: str | None = None
    state: str | None = None
    signal: int = 0  # one that asks a job to end, if that is sent in place of a cancel
    filters: tuple[str, ...] = ()  # the options that only the scheduler can apply

    def names(self, job_id: str) -> bool:
        return any(word.partition("+")[0] == job_id for word in self.named)

    def indices_in(self, array: str) -> set[int] | None:
        """Return the indices that are named of this array, or None for all of them."""
        if not self.named or array in self.named:
            return None
        specs = (word.partition("_")[2] for word in self.named if word.startswith(f"{array}_"))
        return {index for spec in specs for index in batch.array_indices(spec)}

    def covers(self, status: JobStatus, array: str) -> bool:
        if self.name and status.name not in self.name.split(","):
            return False
        if self.state and status.state not in (_STATES.get(word, word) for word in self.state.upper().split(",")):
            return False
        indices = self.indices_in(array)
        return self.names(status.id) or indices is None or bool(indices & batch.array_indices(status.indices))


def scancel(
    real: list[str], arguments: Sequence[str], env: Mapping[str, str], root: Record, scheduler: Scheduler
) -> int:
    """Run the real scancel, compare the run's jobs before and after it, and return its exit code."""
    selection = _selection_of(arguments, env)
    ours = list(_submissions(selection, root, scheduler))
    before = {submission: live for submission in ours if (live := _targets(submission, selection, root, scheduler))}
    selected = _selected(selection, scheduler) if selection.signal and selection.filters and before else None
    code = subprocess.run([*real, *arguments], env=env).returncode
    for submission, targets in before.items():
        with trace.ignoring(Unreachable):  # without proof, the job is not excused
            cancel = _effect(submission.job, targets, selection, scheduler)
            if selection.signal and (selection.named or selection.name) and code == 0:
                signalled = tuple(status.id for status in targets if selected is None or status.id in selected)
                cancel = cancel._replace(signal=selection.signal, signalled=signalled)
            submissions.note_cancel(root, submission.job.token, cancel)
    return programs.exit_code(code)


def _selection_of(arguments: Sequence[str], env: Mapping[str, str]) -> _Selection:
    try:
        given, operands = SCANCEL.scan_mixed(arguments)
    except AicrunError:  # then what becomes of each job has to tell
        return _Selection([])
    named = [word for operand in operands for word in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", operand)]
    defaults = [Option(name, value, ()) for name in _ALSO_BY_VARIABLE if (value := env.get(f"SCANCEL_{name.upper()}"))]
    given = [*defaults, *given]
    word = (options.last(given, "signal") or "").upper().removeprefix("SIG")
    number = next((int(number) for number in _ENDING if word in (str(int(number)), number.name[3:])), 0)
    if options.has(given, *_UNTRACEABLE):
        number = 0
    filters = tuple(f"--{name}={value}" for name in _FILTERS if (value := options.last(given, name)))
    return _Selection(named, options.last(given, "name"), options.last(given, "state"), number, filters)


def _submissions(selection: _Selection, root: Record, scheduler: Scheduler) -> Iterator[Submission]:
    """Yield the command's jobs on file, and any other that the call names, which may have passed the shims by."""
    on_file = root.jobs_on_file()
    yield from (submission for submission in on_file if not submission.is_main)
    for job_id in set(filter(text.is_number, selection.named)) - {submission.job.id for submission in on_file}:
        with trace.ignoring(Unreachable):  # without proof, the job is not excused
            if statuses := scheduler.lookup(job_id):
                yield submissions.unshimmed(job_id, statuses[0], scheduler)


def _selected(selection: _Selection, scheduler: Scheduler) -> set[str]:
    """Return the ids that the filters select, or none if the scheduler cannot say. A signal leaves no other trace."""
    with trace.ignoring(Unreachable):
        return scheduler.selected_by(selection.filters)
    return set()


def _targets(submission: Submission, selection: _Selection, root: Record, scheduler: Scheduler) -> list[JobStatus]:
    """Return the job's tasks that the call may be meant for, and whose command has not come to its own end."""
    job = submission.job
    if selection.named and job.id and not job.array and not selection.names(job.id):
        return []
    scripts = [script for script in root.scripts() if script.header.parent == job.token]
    if scheduler.place().job in {job.id, *(script.header.job for script in scripts)} - {""}:
        return []  # a job that cancels itself, or its own array, is giving up
    decided = {script.header.job for script in scripts if (own := script.verdict()) and own.source == "command"}
    with trace.ignoring(Unreachable):  # without proof, no job is excused
        live = [status for status in scheduler.status(job) if _is_live(status) and status.id not in decided]
        return [status for status in live if selection.covers(status, job.id)]
    return []


def _effect(job: Job, targets: list[JobStatus], selection: _Selection, scheduler: Scheduler) -> submissions.Cancel:
    """Return which of the targets are on their way out since the call."""
    live = [status for status in scheduler.status(job) if _is_live(status)]
    ended = [status for status in targets if status.id not in {other.id for other in live}]
    gone, named = _indices(targets) - _indices(live), selection.indices_in(job.id)
    if named is not None:
        gone &= named
    return submissions.Cancel(tuple(status.id for status in ended), unstarted=max(len(gone) - len(ended), 0))


def _indices(statuses: list[JobStatus]) -> set[int]:
    return {index for status in statuses for index in batch.array_indices(status.indices)}


def _is_live(status: JobStatus) -> bool:
    return not (status.final or status.state == "COMPLETING")
