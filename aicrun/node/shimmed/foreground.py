"""An srun or salloc that its shim waits for, because the scheduler alone cannot say how its job has fared."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from aicrun import messages, programs, trace
from aicrun.errors import Unreachable
from aicrun.probe import Probe
from aicrun.runs import watch
from aicrun.runs.submissions import Exit
from aicrun.schedulers.base import JobStatus
from aicrun.waiting import Wait

_PATIENCE = 600  # an epilog may keep a job COMPLETING for minutes
_FIRST_POLL, _SLOWEST_POLL = 0.25, 10
_UNDISTURBED = ("RUNNING", "COMPLETED")
_PASSED_ON = {*watch.ENDING, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}
_PR_SET_PDEATHSIG = 1


def run(argv: Sequence[str], env: Mapping[str, str], read_stderr: Callable[[IO[bytes]], None] | None = None) -> Exit:
    """Run the program, and pass on to it the signals that its caller sends to the shim.

    They stay blocked afterwards, so that a second one cannot keep the shim from putting the exit on file.
    """
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    mask, libc = signal.pthread_sigmask(signal.SIG_BLOCK, awaited), ctypes.CDLL(None)

    def in_child() -> None:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    killed_by_script = False
    stderr = subprocess.PIPE if read_stderr else None
    with (
        subprocess.Popen(argv, env=env, stderr=stderr, close_fds=False, preexec_fn=in_child) as process,
        ThreadPoolExecutor() as threads,
    ):
        if read_stderr and process.stderr:
            threads.submit(read_stderr, process.stderr)
        while process.poll() is None:
            got = signal.sigtimedwait(awaited, 1)
            if got and got.si_signo in _PASSED_ON and got.si_code <= 0:  # a terminal signals the program itself too
                killed_by_script |= got.si_signo in watch.ENDING and _is_the_script(got.si_pid)
                process.send_signal(got.si_signo)
    return Exit(programs.exit_code(process.returncode), killed_by_script)


def _is_the_script(sender: int) -> bool:
    """Tell whether a signal was the script's wish. One from `timeout` means that the job has hung."""
    with trace.ignoring(ProcessLookupError):
        return os.getsid(sender) == os.getsid(0) and Probe().read_or(f"/proc/{sender}/comm").strip() != "timeout"
    return True  # kill and pkill may be gone already


def confirmed(statuses: Callable[[], list[JobStatus]]) -> int:
    """Return the exit code for an srun that has passed, but whose tasks have no exec and may answer a cancel with 0."""
    if ended := _ended_by_scheduler(statuses):
        messages.error(f"the tasks exited 0, but job {ended.id} ended as {ended.state}.")
        return 128 + signal.SIGTERM
    return 0


def _ended_by_scheduler(statuses: Callable[[], list[JobStatus]]) -> JobStatus | None:
    """Raises Unreachable if the scheduler does not say in time, since a pass needs its word too."""
    wait, delay = Wait("the scheduler's word on a job whose tasks have exited 0", _PATIENCE), _FIRST_POLL
    while True:
        with trace.ignoring(Unreachable):
            found = statuses()
            if not any(status.state == "COMPLETING" for status in found):
                return next((s for s in found if s.final and not s.batch and s.state not in _UNDISTURBED), None)
        time.sleep(delay)
        delay = min(delay * 1.5, _SLOWEST_POLL)
        wait.tick()
