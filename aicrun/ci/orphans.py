"""As a job ends, GitHub's runner kills every process that has the job's tracking id in /proc/PID/environ."""

import os
import signal
import subprocess

from aicrun import programs, trace
from aicrun.records.identity import stat_of

TRACKING_VARIABLE = "RUNNER_TRACKING_ID"


def drop_tracking_id() -> str:
    """Have the runner spare this process and its future children. Returns the id, if there was one."""
    tracking_id = os.environ.pop(TRACKING_VARIABLE, "")
    if tracking_id:
        with trace.ignoring(OSError):  # without the right to do so, the guard and the next exec remain
            _blank_in_first_environment(TRACKING_VARIABLE)
    return tracking_id


def _blank_in_first_environment(name: str) -> None:
    """/proc shows the memory in which the process got its variables, and unsetenv leaves that as it was."""
    stat = stat_of(os.getpid())
    assert stat, "/proc is not mounted"
    address = stat.env_start
    with open("/proc/self/environ", "rb") as file:
        entries = file.read().split(b"\0")
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        for entry in entries:
            if entry.startswith(f"{name}=".encode()):
                os.pwrite(memory.fileno(), bytes(len(entry)), address)
            address += len(entry) + 1


class Decoy:
    """An idle child that carries the id in our place, so its death says that the job is over. It ends when we do."""

    def __init__(self, tracking_id: str) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        if tracking_id and (cat := programs.find("cat")):
            with trace.ignoring(OSError):
                self._child = subprocess.Popen([cat], stdin=subprocess.PIPE, env={TRACKING_VARIABLE: tracking_id})

    def killed(self) -> bool:
        return self._child is not None and self._child.poll() == -signal.SIGKILL
