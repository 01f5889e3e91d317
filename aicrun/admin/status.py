"""What runs there are, from the records alone: it is quick, and works while the scheduler is down."""

import itertools
from typing import NamedTuple

from aicrun import messages
from aicrun.errors import AicrunError, describe
from aicrun.records import fresh
from aicrun.records.record import Record
from aicrun.records.store import Store
from aicrun.records.verdict import Verdict
from aicrun.settings import Settings

RECENT = 10


class RunStatus(NamedTuple):
    key: str
    kind: str
    state: str  # waiting, running, holding, orphaned, passed, failed, cancelled or timed-out
    command: tuple[str, ...]
    jobs: tuple[str, ...]
    node: str
    gpus: tuple[str, ...]
    age: float  # seconds since it began
    url: str
    verdict: Verdict | None
    left: tuple[str, ...]


def report(settings: Settings, key: str = "", everything: bool = False) -> list[RunStatus]:
    """The unfinished runs and the last few others, newest first."""
    store = Store(settings.path("state_dir"))
    if key:
        records = [store.open(key)]
    else:
        history = (record for _, record in store.newest_first())
        live = [record for record in store.unfinished(quiet=True) if not record.nested]
        records = list({r.key: r for r in [*live, *itertools.islice(history, None if everything else RECENT)]}.values())
    now = fresh.now(store.runs)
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
    run, verdict, closing = record.header, record.verdict(), record.closing()
    payloads = [record] if run.kind == "exec" else [r for r in record.execs()[:1000] if "_" not in r.path.name]
    progress = [payload.progress() for payload in payloads[-50:]]
    place = next((p for p in reversed(progress) if p.gpus), progress[-1] if progress else None)
    jobs = [s.job.id for s in record.submissions() if s.job.id and s.via != "run"]
    jobs += [p.job.id for p in progress if p.job and run.kind == "exec"]
    if closing and verdict:
        state = verdict.word
    elif record.kept() is False:
        state = "orphaned"
    elif record.marked("holding"):
        state = "holding"
    else:
        state = "running" if any(p.started for p in progress) else "waiting"
    age = max(now - (record.path / "run.json").stat().st_mtime, 0)
    node, gpus = (place.node, place.gpus) if place else ("", ())
    left = closing.left if closing else ()
    return RunStatus(record.key, run.kind, state, run.command, tuple(jobs), node, gpus, age, run.url, verdict, left)
