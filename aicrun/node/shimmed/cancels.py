"""A script's scancel. A job that the script itself ends, such as a server, has not failed."""

import re
import signal
import subprocess
from collections.abc import Mapping, Sequence

from aicrun import options, programs, trace
from aicrun.errors import AicrunError, Unreachable
from aicrun.options import Grammar, Option
from aicrun.records import files
from aicrun.records.record import Record, Submission
from aicrun.runs import excuses
from aicrun.schedulers import batch
from aicrun.schedulers.base import JobStatus, Scheduler

SCANCEL = Grammar(
    "scancel",
    valued="""A|account M|cluster|clusters jobname|n|name p|partition q|qos R|reservation sibling s|signal t|state
        u|user wckey w|nodelist controller""",
    flags="b|batch ctld c|cron f|full help H|hurry i|interactive me Q|quiet usage v|verbose V|version",
    getopt=True,
)
_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGKILL}


def scancel(
    real: list[str], arguments: Sequence[str], env: Mapping[str, str], root: Record, scheduler: Scheduler
) -> int:
    given: list[Option] = []
    named: list[str] = []
    with trace.ignoring(AicrunError):  # then what becomes of each job has to tell
        given, operands = SCANCEL.scan_mixed(arguments)
        named = [word for operand in operands for word in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", operand)]
    ours = [submission for submission in root.jobs_on_file() if submission.via == "sbatch"]
    before = {s: live for s in ours if (live := _targets(s, given, named, root, scheduler))}
    code = subprocess.run([*real, *arguments], env=env).returncode
    for submission, targets in before.items():
        with trace.ignoring(Unreachable):
            cancel = _outcome(submission, targets, named, scheduler)
            if (number := _signal(given)) and (named or options.last(given, "name")) and code == 0:
                cancel = cancel._replace(jobs=tuple(status.id for status in targets), signal=number)
            excuses.note_cancel(root, submission.job.token, cancel, files.new_token())
    return programs.exit_code(code)


def _targets(
    submission: Submission, given: list[Option], named: list[str], root: Record, scheduler: Scheduler
) -> list[JobStatus]:
    """Those that the call may be meant for, and whose command has not come to its own end."""
    job, name = submission.job, options.last(given, "name")
    ids = {re.split(r"[_+]", word)[0] for word in named}
    if named and job.id and not job.array and job.id not in ids:
        return []
    scripts = (script for script in root.scripts() if script.header.parent == job.token)
    decided = {script.header.job for script in scripts if (own := script.verdict()) and own.source == "command"}
    with trace.ignoring(Unreachable):
        live = [status for status in scheduler.status(job) if _goes_on(status) and status.id not in decided]
        return [s for s in live if (not named or ids & {s.id, job.id}) and (not name or s.name in name.split(","))]
    return []


def _outcome(
    submission: Submission, targets: list[JobStatus], named: list[str], scheduler: Scheduler
) -> excuses.Cancel:
    going_on = [status for status in scheduler.status(submission.job) if _goes_on(status)]
    ended = tuple(status.id for status in targets if status.id not in {other.id for other in going_on})
    unstarted = 0
    if submission.job.array and any(status.state == "PENDING" for status in targets):
        ranges = [word.partition("_")[2].strip("[]") for word in named if word.startswith(f"{submission.job.id}_")]
        unstarted = sum(batch.array_size([Option("array", spec, ())]) for spec in ranges)
        if not any(status.state == "PENDING" for status in going_on):
            unstarted = submission.tasks
    return excuses.Cancel(ended, unstarted=unstarted)


def _goes_on(status: JobStatus) -> bool:
    return not (status.final or status.state == "COMPLETING")


def _signal(given: list[Option]) -> int:
    """Its number, if it is one that asks a job to end."""
    word = (options.last(given, "signal") or "").upper().removeprefix("SIG")
    return next((int(number) for number in _ENDING if word in (str(int(number)), number.name[3:])), 0)
