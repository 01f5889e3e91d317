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
from aicrun.waiting import Wait

_PATIENCE = 600  # an epilog may keep a job COMPLETING for minutes
_UNDISTURBED = ("RUNNING", "COMPLETED")


def srun(argv: Sequence[str], env: Mapping[str, str], statuses: Callable[[], list[JobStatus]]) -> int:
    with subprocess.Popen(argv, env=env, close_fds=False) as process:
        signals.pass_on_to(process, (*signals.ENDING, signal.SIGUSR1, signal.SIGUSR2))
        if os.isatty(0):  # the terminal sends it to srun too
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    if process.returncode == 0 and (ended := _ended_by_scheduler(statuses)):
        messages.error(f"the tasks exited 0, but job {ended.id} ended as {ended.state}.")
        return 128 + signal.SIGTERM
    return programs.exit_code(process.returncode)


def _ended_by_scheduler(statuses: Callable[[], list[JobStatus]]) -> JobStatus | None:
    """Raises Unreachable if the scheduler does not say in time, since a pass needs its word too."""
    wait = Wait("the scheduler's word on a job whose tasks have exited 0", _PATIENCE)
    while True:
        with trace.ignoring(Unreachable):
            found = statuses()
            if not any(status.state == "COMPLETING" for status in found):
                return next((s for s in found if s.final and not s.batch and s.state not in _UNDISTURBED), None)
        time.sleep(0.25)
        wait.tick()
