"""Telling when the CI job is over, for what is meant to outlive its step. Each runner shows it in its own way."""

import os
import re
import time

from aicrun import trace
from aicrun.ci import runner
from aicrun.records.identity import Process, environment_of

_AFTER_SCRIPT_LIMIT = 300  # GitLab's default
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}


def job_process() -> Process | None:
    """The process that lasts longest without outlasting the CI job."""
    job, step = runner.on_runner(), runner.step_processes()
    if job is None or not step:
        return None
    if job.marker == runner.BUILDKITE_MARKER:
        return _bootstrap()
    return None if job.marker in environment_of(step[-1].pid) else step[-1]


def _bootstrap() -> Process | None:
    """The first process of a Buildkite job. The agent above it goes on to other jobs.

    It is no ancestor of a helper that a hook has left in the background.
    """
    names = (runner.BUILDKITE_MARKER, "BUILDKITE_JOB_ID")
    ours = [os.environ.get(name) for name in names]
    found = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        theirs = environment_of(pid)
        if [theirs.get(name) for name in names] == ours and (process := Process.of(pid)):
            found.append(process)
    return min(found, key=lambda process: (process.started, process.pid), default=None)


class JobEnd:
    """The death of `process`, except where GitLab goes on to the job's later stages.

    No process there lasts for a whole job, but the file that GITLAB_ENV names does: the last stage deletes it.
    A job that times out skips that stage, so we wait no longer than after_script may take.
    """

    def __init__(self, process: Process | None) -> None:
        self._process = process
        self._file = os.environ.get("GITLAB_ENV", "") if runner.on_runner() else ""
        self._inode: int | None = None
        self._died: float | None = None
        self._note_file()

    def reached(self) -> bool:
        if self._died is None and self._process:
            if self._process.alive() is not False:
                self._note_file()  # the script may replace it, as sed -i does
                return False
            self._died = time.monotonic()
        if self._inode is None:
            return self._died is not None
        if self._died is not None and time.monotonic() - self._died > _after_script_limit():
            return True
        try:
            return os.stat(self._file).st_ino != self._inode  # the next job makes one of the same name
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    def _note_file(self) -> None:
        if self._file:
            with trace.ignoring(OSError):
                self._inode = os.stat(self._file).st_ino


def _after_script_limit() -> float:
    """The variable holds one of Go's durations, such as 1h30m."""
    parts = re.findall(r"([0-9]*\.?[0-9]+)(h|ms|m|s)", os.environ.get("RUNNER_AFTER_SCRIPT_TIMEOUT", ""))
    return sum(float(number) * _SECONDS[unit] for number, unit in parts) or _AFTER_SCRIPT_LIMIT
