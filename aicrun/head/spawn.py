"""Seeing to it that a run has a session. Of several clients that find it gone, exactly one starts the next."""

import json
import os
import signal
import subprocess
from typing import NamedTuple

from aicrun import trace
from aicrun.errors import AicrunError, Unreachable
from aicrun.head import detached
from aicrun.records import files, lifecycle
from aicrun.records.identity import this_host
from aicrun.records.record import RECORD_VARIABLE, Record, Term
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
    """Start a session if the run lacks one. With no plan it can only see through what was started."""
    terms = record.terms()  # before the look, so that our claim fails if another is made after it
    if plan and not terms:
        if record.closing():
            return
    elif lifecycle.may_have_keeper(record) or not lifecycle.lacks_session(lifecycle.observe(record)):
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


def adopt_unkept(store: Store) -> None:
    """The runs that were started here and only need a session to go on. Nobody may come back for them."""
    for record in store.maybe_orphaned():
        with trace.ignoring(AicrunError, OSError):
            if not lifecycle.may_have_keeper(record) and lifecycle.remedy(lifecycle.observe(record)) == "adopt":
                ensure(record, None)


def _recorded_plan(record: Record) -> Plan:
    plan = record.read("plan", Plan)
    if plan is None:
        raise Unreachable(f"aicrun was killed as run {record.key} began, so nothing was started.")
    # A client that went along with the last session never asked for a cancel.
    return plan if plan.client and plan.client.alive() else plan._replace(client=None)


def _start(record: Record, term: Term, orders: Orders, stdin: int | None) -> None:
    unattended = not (orders.nested or orders.plan.client)
    with detached.session(record, stdin, HELD, leave_login=unattended) as child:
        if child.process and term.claim(child.process):
            if term.number > 1:
                record.log_message("note", f"the run's session had died; a new one takes over on {this_host()}")
            child.tell(json.dumps(files.encode(orders)).encode())
