"""A script's scancel. A job that the script itself ends, such as a server, has not failed."""

import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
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


class _Aim(NamedTuple):
    """Which jobs a call is meant for, as far as its words and a job's status can tell."""

    named: list[str]  # such as 12, 12_3 or 12_[1-4]
    name: str | None = None
    state: str | None = None
    signal: int = 0  # one that asks a job to end, if that is sent in place of a cancel
    filters: tuple[str, ...] = ()  # the options that only the scheduler can apply

    def indices_in(self, array: str) -> set[int] | None:
        """None for all of them."""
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
        is_named = any(word.partition("+")[0] == status.id for word in self.named)
        return is_named or indices is None or bool(indices & batch.array_indices(status.indices))


def scancel(
    real: list[str], arguments: Sequence[str], env: Mapping[str, str], root: Record, scheduler: Scheduler
) -> int:
    aim = _aim_of(arguments, env)
    ours = [submission for submission in root.jobs_on_file() if not submission.is_main]
    before = {submission: live for submission in ours if (live := _targets(submission, aim, root, scheduler))}
    selected = _selected(aim, scheduler) if aim.signal and aim.filters and before else None
    code = subprocess.run([*real, *arguments], env=env).returncode
    for submission, targets in before.items():
        with trace.ignoring(Unreachable):
            cancel = _outcome(submission.job, targets, aim, scheduler)
            if aim.signal and (aim.named or aim.name) and code == 0:
                signalled = tuple(status.id for status in targets if selected is None or status.id in selected)
                cancel = cancel._replace(signal=aim.signal, signalled=signalled)
            submissions.note_cancel(root, submission.job.token, cancel)
    for job_id in {word for word in aim.named if text.is_number(word)} - {submission.job.id for submission in ours}:
        submissions.note_cancel(root, submissions.stray_token(job_id), submissions.Cancel((job_id,)))
    return programs.exit_code(code)


def _aim_of(arguments: Sequence[str], env: Mapping[str, str]) -> _Aim:
    try:
        given, operands = SCANCEL.scan_mixed(arguments)
    except AicrunError:  # then what becomes of each job has to tell
        return _Aim([])
    named = [word for operand in operands for word in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", operand)]
    defaults = [Option(name, value, ()) for name in _ALSO_BY_VARIABLE if (value := env.get(f"SCANCEL_{name.upper()}"))]
    given = [*defaults, *given]
    word = (options.last(given, "signal") or "").upper().removeprefix("SIG")
    number = next((int(number) for number in _ENDING if word in (str(int(number)), number.name[3:])), 0)
    if options.has(given, *_UNTRACEABLE):
        number = 0
    filters = tuple(f"--{name}={value}" for name in _FILTERS if (value := options.last(given, name)))
    return _Aim(named, options.last(given, "name"), options.last(given, "state"), number, filters)


def _selected(aim: _Aim, scheduler: Scheduler) -> set[str]:
    """A signal leaves no trace in a job's state. So where the scheduler cannot say whom it reaches, none is excused."""
    with trace.ignoring(Unreachable):
        return scheduler.selected_by(aim.filters)
    return set()


def _targets(submission: Submission, aim: _Aim, root: Record, scheduler: Scheduler) -> list[JobStatus]:
    """Those that the call may be meant for, and whose command has not come to its own end."""
    job = submission.job
    if aim.named and job.id and not job.array and job.id not in (word.partition("+")[0] for word in aim.named):
        return []
    scripts = [script for script in root.scripts() if script.header.parent == job.token]
    if scheduler.place().job in {job.id, *(script.header.job for script in scripts)} - {""}:
        return []  # a job that cancels itself, or its own array, is giving up
    decided = {script.header.job for script in scripts if (own := script.verdict()) and own.source == "command"}
    with trace.ignoring(Unreachable):
        live = [status for status in scheduler.status(job) if _goes_on(status) and status.id not in decided]
        return [status for status in live if aim.covers(status, job.id)]
    return []


def _outcome(job: Job, targets: list[JobStatus], aim: _Aim, scheduler: Scheduler) -> submissions.Cancel:
    going_on = [status for status in scheduler.status(job) if _goes_on(status)]
    ended = [status for status in targets if status.id not in {other.id for other in going_on}]
    gone, aimed = _indices(targets) - _indices(going_on), aim.indices_in(job.id)
    if aimed is not None:
        gone &= aimed
    return submissions.Cancel(tuple(status.id for status in ended), unstarted=max(len(gone) - len(ended), 0))


def _indices(statuses: list[JobStatus]) -> set[int]:
    return {index for status in statuses for index in batch.array_indices(status.indices)}


def _goes_on(status: JobStatus) -> bool:
    return not (status.final or status.state == "COMPLETING")
