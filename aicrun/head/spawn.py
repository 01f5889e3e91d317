"""Seeing to it that a run has a session. Of several clients that find it gone, exactly one starts the next."""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from aicrun import programs, trace
from aicrun.errors import AicrunError, Unreachable
from aicrun.head import logind
from aicrun.records import files
from aicrun.records.identity import Process, this_host
from aicrun.records.record import RECORD_VARIABLE, TOKEN_VARIABLE, Record
from aicrun.records.sessions import Term
from aicrun.records.store import Store
from aicrun.runs.plan import Plan

MAX_DEATHS = 6  # in a row
DISMISSALS = (signal.SIGTERM, signal.SIGHUP)
CANCEL = signal.SIGUSR1  # from a client that cannot write the sentinel
HELD = (*DISMISSALS, CANCEL)


class Orders(NamedTuple):
    """What a new session is told through a pipe, since the plan may hold secrets."""

    plan: Plan
    term: int
    may_start: bool
    nested: bool  # the run was started under an exec, and ends with that


def ensure(record: Record, plan: Plan | None, *, stdin: int | None = subprocess.DEVNULL) -> None:
    """Start a session unless one is alive. With no plan it can only see through what was started."""
    terms = record.terms()
    if record.closing() or ((terms or not plan) and record.kept() is not False):
        return
    if len(terms) >= MAX_DEATHS and not any(term.stepped_down() for term in terms[-MAX_DEATHS:]):
        raise Unreachable(f"the session of run {record.key} keeps dying; see {record.path / 'session.log'}.")
    if plan:
        record.write("plan", plan.for_the_record(), replace=False)
    term = terms[-1].next() if terms else record.term(1)
    if plan:
        orders = Orders(plan, term.number, may_start=True, nested=RECORD_VARIABLE in os.environ)
    else:
        orders = Orders(_recorded_plan(record), term.number, may_start=False, nested=False)
    _start(record, term, orders, stdin)


def adopt_vacant(store: Store) -> None:
    """The runs that were started here and have lost their session with its login. Nobody may come back for them."""
    for record in store.unfinished(this_host(), quiet=True):
        with trace.ignoring(AicrunError, OSError):
            if record.is_vacant():
                ensure(record, None)


def _recorded_plan(record: Record) -> Plan:
    plan = record.read("plan", Plan)
    if plan is None:
        raise Unreachable(f"aicrun was killed as run {record.key} began, so nothing was started.")
    # A client that went along with the last session never asked for a cancel.
    return plan if plan.client and plan.client.alive() else plan._replace(client=None)


def _start(record: Record, term: Term, orders: Orders, stdin: int | None) -> None:
    # A GitHub runner kills whatever carries its tracking id when the job ends.
    dropped = ("RUNNER_TRACKING_ID", RECORD_VARIABLE, TOKEN_VARIABLE)
    way_out = [] if orders.nested or orders.plan.client else logind.way_out()
    reader, writer = os.pipe()
    with open(record.path / "session.log", "ab") as log, open(writer, "wb") as channel, _signals_held():
        child = subprocess.Popen(
            [*way_out, *programs.myself("_session", str(record.path), str(reader))],
            stdin=stdin,
            stdout=log,
            stderr=log,
            env={name: value for name, value in os.environ.items() if name not in dropped},
            pass_fds=[reader],
            start_new_session=True,
        )
        os.close(reader)
        if (process := Process.of(child.pid)) and term.claim(process):
            if term.number > 1:
                record.log_message("note", f"the run's session had died; a new one takes over on {this_host()}")
            channel.write(json.dumps(files.encode(orders)).encode())


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """The child inherits this, so a logout that comes while its Python starts waits until it can step down."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, HELD)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
