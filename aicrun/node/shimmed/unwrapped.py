"""An srun whose tasks have no exec, outside a batch job. If they answer a cancel with 0, the scheduler must tell."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

from aicrun import messages, programs, trace
from aicrun.errors import Unreachable
from aicrun.runs import signals
from aicrun.schedulers.base import JobStatus

_PATIENCE = 60
_UNDISTURBED = ("RUNNING", "COMPLETED")


def srun(argv: Sequence[str], env: Mapping[str, str], statuses: Callable[[], list[JobStatus]]) -> int:
    with subprocess.Popen(argv, env=env, close_fds=False) as process:
        for number in (*signals.ENDING, signal.SIGUSR1, signal.SIGUSR2):
            if number == signal.SIGINT and os.isatty(0):  # the terminal sends it to srun too
                signal.signal(number, signal.SIG_IGN)
            elif signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: process.send_signal(number))
    if process.returncode == 0 and (ended := _ended_by_scheduler(statuses)):
        messages.error(f"the tasks exited 0, but job {ended.id} ended as {ended.state}.")
        return 128 + signal.SIGTERM
    return programs.exit_code(process.returncode)


def _ended_by_scheduler(statuses: Callable[[], list[JobStatus]]) -> JobStatus | None:
    deadline = time.monotonic() + _PATIENCE
    with trace.ignoring(Unreachable):
        while time.monotonic() < deadline:
            found = statuses()
            if not any(status.state == "COMPLETING" for status in found):
                return next((s for s in found if s.final and not s.batch and s.state not in _UNDISTURBED), None)
            time.sleep(0.25)
    return None
