"""`aicrun status`. It reads only the records, so it is quick, and works while the scheduler is down."""

import itertools
from typing import NamedTuple

from aicrun import messages, programs
from aicrun.errors import AicrunError, describe
from aicrun.records import lifecycle, nfs
from aicrun.records.record import Kind, Progress, Record
from aicrun.records.store import Store
from aicrun.records.verdict import Verdict
from aicrun.settings import Settings
from aicrun.worktrees import homes, worktree

RECENT = 10
_SOME_TASKS = 50


class RunStatus(NamedTuple):
    """One run, as `status --json` shows it."""

    key: str
    kind: Kind
    state: str  # waiting, running, holding, orphaned, passed, failed, cancelled or timed-out
    command: tuple[str, ...]
    jobs: tuple[str, ...]
    node: str
    gpus: tuple[str, ...]
    age: float  # seconds since it began
    url: str
    verdict: Verdict | None
    left: tuple[str, ...]
    kept: tuple[str, ...] = ()  # worktrees that are still there


def report(settings: Settings, key: str = "", everything: bool = False) -> list[RunStatus]:
    """Return one run, or the unfinished runs and the last few others, newest first."""
    store = Store(settings.path("state_dir"))
    if key:
        records = [store.open(key)]
    else:
        history = (record for _, record in store.newest_first())
        live = [record for record in store.unfinished(quiet=True) if not record.nested]
        records = list({r.key: r for r in [*live, *itertools.islice(history, None if everything else RECENT)]}.values())
    now = nfs.now(store.runs)
    found = []
    for record in records:
        try:
            found.append(_status(record, now))
        except (AicrunError, OSError) as error:
            if key:
                raise
            messages.warn(f"skipped: {describe(error)}")
    return sorted(found, key=lambda status: status.age)


def _status(record: Record, now: float) -> RunStatus:
    header, facts = record.header, lifecycle.observe(record)
    execs = [record] if header.kind == "exec" else record.latest_scripts()
    progress = [one.progress() for one in execs]
    if header.kind == "run" and not any(one.job for one in progress):  # its work may be all in srun's tasks
        progress += [one.progress() for one in record.execs()[:_SOME_TASKS]]
    place = max(progress, key=lambda one: (bool(one.gpus), bool(one.job)), default=Progress())
    if facts.verdict and facts.verdict.code and facts.verdict.job and facts.verdict.node:
        place = place._replace(node=facts.verdict.node, gpus=facts.verdict.gpus)
    jobs = [submission.job.id for submission in record.submissions() if submission.job.id and submission.via != "run"]
    if place.job and (header.kind == "exec" or not jobs):
        jobs.append(place.job.id)
    return RunStatus(
        key=record.key,
        kind=header.kind,
        state=_state(facts),
        command=("aicrun", "doctor") if programs.command_of_myself(header.command) == "_doctor" else header.command,
        jobs=tuple(jobs),
        node=place.node,
        gpus=place.gpus,
        age=max(now - record.created(), 0),
        url=header.url,
        verdict=record.read("verdict", Verdict),  # unlike `observe`, this reports a damaged one
        left=facts.closing.left if facts.closing else (),
        kept=(*worktree.kept_checkouts(record), *homes.kept_paths(record)) if facts.closing else (),
    )


def _state(facts: lifecycle.Facts) -> str:
    match lifecycle.phase(facts):
        case "closed" | "leftovers":
            return facts.verdict.word if facts.verdict else "orphaned"
        case _ if facts.is_orphaned:
            return "orphaned"
        case "holding":
            return "holding"
        case _:
            return "running" if facts.started else "waiting"
