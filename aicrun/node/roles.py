"""An exec's place in its run: its record, and what the rest of the run can end it by."""

import math
import os
from typing import NamedTuple

from aicrun import secrets, text, trace
from aicrun.ci.runner import Names
from aicrun.containers import shims
from aicrun.containers.images.flags import InImage
from aicrun.errors import AicrunError
from aicrun.records import files
from aicrun.records.changes import ChangeDetector
from aicrun.records.identity import Process
from aicrun.records.record import REPLACED, Header, Record, Role
from aicrun.records.store import Store
from aicrun.runs import watch

# MOVED:
# What an exec is asked to do.


class Script(NamedTuple):
    """Which job's script an exec is."""

    submission: str  # its token
    job: str
    rank: str


class Work(NamedTuple):
    command: tuple[str, ...]
    gpus: int | None = None
    keep_job: bool = False
    repo: str = ""
    ref: str = ""
    stage: str = ""
    role: Role = "bare"  # which becomes `nested` if there turns out to be an exec above
    script: Script | None = None
    streamed: bool = False  # somebody follows its output
    owns_log: bool = False  # and yet the command writes to the file itself
    on_head: bool = False  # of a cluster, where it owns no GPU
    within: Record | None = None  # on a plain host: the exec under which its run was started
    stands_in: bool = False  # aicrun has put it between a scheduler and that one's script or task
    keeps: bool = False  # what its command starts lasts until the job, CI job, login session or exec above ends
    image: InImage | None = None  # to run it in
    enters_box: bool = False  # or it is a step, and its allocation has a container for it
    forwarded: tuple[str, ...] = ()  # the names of the variables that the step takes in there
    is_rank: bool = False  # of --per-node
    serves_steps: bool = False  # its command is the step server, and no work of the user's

    @property
    def lets_shells_in(self) -> bool:
        """An allocation's own server does that for it."""
        return self.role not in ("task", "step") and not self.serves_steps

    @property
    def may_be_container(self) -> bool:
        """The adapters are imported only for a command that can need them."""
        if self.image or self.enters_box:  # whatever it names is inside that
            return False
        words = (word for argument in self.command for word in argument.split())
        return any(os.path.basename(word) in shims.CONTAINER_PROGRAMS for word in words)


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
