"""An exec's place in its run: its record, and what the rest of the run can end it by."""

import math
import os

from aicrun import secrets, text, trace
from aicrun.ci.runner import Names
from aicrun.errors import AicrunError
from aicrun.records import files
from aicrun.records.changes import ChangeDetector
from aicrun.records.identity import Process
from aicrun.records.record import REPLACED, Header, Record, Role
from aicrun.records.store import Store
from aicrun.runs import watch

_QUICKEST_PULSE, _SLOWEST_PULSE = 1, 15


class Pulse:
    """A job's sign of life for the session. It slows down while nothing happens in the run."""

    def __init__(self, record: Record, detector: ChangeDetector) -> None:
        self.record, self.detector = record, detector
        self._last, self._promised = -math.inf, _QUICKEST_PULSE

    def beat(self) -> None:
        interval = min(max(int(self.detector.quiet_for / 2), _QUICKEST_PULSE), _SLOWEST_PULSE)
        now = self.detector.clock.now()
        if now - self._last >= min(interval, self._promised):
            self._last, self._promised = now, interval
            self.record.pulse(next_within=interval)


def new_header(command: tuple[str, ...], names: Names, role: Role) -> Header:
    token, creator = files.new_token(), Process.current()
    command = secrets.command_without(command)
    return Header("exec", token, command, os.getuid(), creator, names.stage, names.url, names.artifacts, role)


def learn_secrets(root: Record) -> None:
    """What --env has forwarded must not go from the log into a verdict or the node's history."""
    from aicrun.runs.plan import Plan

    with trace.ignoring(AicrunError, OSError):
        if plan := root.read("plan", Plan):
            secrets.hide_variables(plan.forwarded)


def join_as_script(root: Record, header: Header, submission: str, job: str, rank: str) -> Record:
    header = header._replace(parent=submission, job=job, rank=rank)
    record = Store.of(root).create(f"{submission}-{job}-{text.slug(rank)}", header, inside=root)
    files.reserve_space(record.path)
    return record


def join_below(parent: Record, header: Header) -> Record:
    """The name begins with the parent's token, so that one finds its own without reading every header."""
    header = header._replace(parent=parent.header.token)
    if header.role == "task":
        header = header._replace(job=os.environ.get("SLURM_JOB_ID", ""))
    return Store.of(parent).create(f"{header.parent}_{header.token}", header, inside=parent)


def listen(record: Record, ending: watch.Watch, detector: ChangeDetector, *, holds_lease: bool) -> None:
    """The record is on file by now. So whoever ends the attempt later finds it, and we find who did so earlier."""
    ending.add(watch.on_file(record.sentinel))
    if record.header.is_script:
        if record.header.parent in record.root.attempt().replaced:
            record.cancel(REPLACED)
        ending.add(Pulse(record, detector).beat)
    if holds_lease:
        from aicrun.runs.lease import JobLease

        if lease := JobLease.of(record.root, ending.clock):
            ending.add(lease.check)
