"""Seeing to it that a run has a session. Of several clients that find it dead, exactly one starts the next."""

import json
import os
import subprocess

from aicrun import programs
from aicrun.errors import Unreachable
from aicrun.records import files
from aicrun.records.identity import Process
from aicrun.records.record import RECORD_VARIABLE, TOKEN_VARIABLE, Record
from aicrun.runs.plan import Plan

MAX_SESSIONS = 6


def ensure(record: Record, plan: Plan | None, *, stdin: int | None = subprocess.DEVNULL) -> None:
    """Start a session unless one is alive. With no plan it can only see through what was started."""
    sessions = record.read_all("sessions", Process)
    if record.closing() or (sessions[-1].alive() is not False if sessions else not plan and record.kept() is not False):
        return
    if len(sessions) >= MAX_SESSIONS:
        raise Unreachable(f"the session of run {record.key} keeps dying; see {record.path / 'session.log'}.")
    if plan:
        record.write("plan", plan.for_the_record(), replace=False)
    request = {"plan": files.encode(plan or record.read("plan", Plan)), "may_start": plan is not None}
    if request["plan"] is None:
        raise Unreachable(f"aicrun was killed as run {record.key} began, so nothing was started.")
    # A GitHub runner kills whatever carries its tracking id when the job ends.
    dropped = ("RUNNER_TRACKING_ID", RECORD_VARIABLE, TOKEN_VARIABLE)
    reader, writer = os.pipe()
    with open(record.path / "session.log", "ab") as log, open(writer, "wb") as channel:
        child = subprocess.Popen(
            programs.myself("_session", str(record.path), str(reader)),
            stdin=stdin,
            stdout=log,
            stderr=log,
            env={name: value for name, value in os.environ.items() if name not in dropped},
            pass_fds=[reader],
            start_new_session=True,
        )
        os.close(reader)
        if (process := Process.of(child.pid)) and record.write(f"sessions/{len(sessions) + 1}", process, replace=False):
            if sessions:
                record.log_message("note", "the run's session had died; a new one takes over")
            channel.write(json.dumps(request).encode())
