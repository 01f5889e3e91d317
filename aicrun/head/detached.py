"""Starting a session's process so that it outlives its client, its CI step and, where that can be had, its login."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from aicrun import installation, programs
from aicrun.ci.orphans import TRACKING_VARIABLE
from aicrun.head import logind
from aicrun.records.identity import Process
from aicrun.records.record import RECORD_VARIABLE, TOKEN_VARIABLE, Record
from aicrun.records.store import Store


class Child(NamedTuple):
    process: Process | None  # None if it has died already
    tell: Callable[[bytes], object]  # one that is told nothing exits


@contextlib.contextmanager
def session(record: Record, stdin: int | None, held: Collection[int], *, leave_login: bool) -> Iterator[Child]:
    """It starts with the `held` signals blocked, so a logout that comes while Python loads waits for its handler."""
    installation.ensure_copy(Store.of(record).path)
    dropped = (TRACKING_VARIABLE, RECORD_VARIABLE, TOKEN_VARIABLE)
    way_out = logind.way_out() if leave_login else []
    reader, writer = os.pipe()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        with open(record.path / "session.log", "ab") as log, open(writer, "wb") as channel:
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
            yield Child(Process.of(child.pid), channel.write)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
