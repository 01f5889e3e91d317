"""Telling when the CI job is over, for what is meant to outlive its step. Each runner shows it in its own way."""

import contextlib
import os
import re
import time

from aicrun.ci import identity
from aicrun.records.identity import Process, environment_of

_AFTER_SCRIPT_LIMIT = 300  # GitLab's default
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}


def job_process() -> Process | None:
    """The ancestor that lasts longest without outlasting the CI job."""
    job, step = identity.on_runner(), identity.step_processes()
    if job is None or not step:
        return None
    marked = [process for process in step if job.marker in environment_of(process.pid)]
    if job.marker == identity.BUILDKITE_MARKER and marked:
        return marked[-1]  # This is the job's bootstrap. The agent above it goes on to other jobs.
    return None if step[-1] in marked else step[-1]


class JobEnd:
    """The death of `process`, except where GitLab goes on to the job's later stages.

    No process there lasts for a whole job, but the file that GITLAB_ENV names does: the last stage deletes it.
    A job that times out skips that stage, so we wait no longer than after_script may take.
    """

    def __init__(self, process: Process | None) -> None:
        self._process = process
        self._file = os.environ.get("GITLAB_ENV", "") if identity.on_runner() else ""
        self._inode: int | None = None
        with contextlib.suppress(OSError):
            self._inode = os.stat(self._file).st_ino
        self._died: float | None = None

    def reached(self) -> bool:
        if self._died is None and self._process and self._process.alive() is False:
            self._died = time.monotonic()
        if self._inode is None:
            return self._died is not None
        if self._died is not None and time.monotonic() - self._died > _after_script_limit():
            return True
        try:
            return os.stat(self._file).st_ino != self._inode  # the next job makes one of the same name
        except OSError as error:
            return isinstance(error, FileNotFoundError)


def _after_script_limit() -> float:
    """The variable holds one of Go's durations, such as 1h30m."""
    parts = re.findall(r"([0-9]*\.?[0-9]+)(h|ms|m|s)", os.environ.get("RUNNER_AFTER_SCRIPT_TIMEOUT", ""))
    return sum(float(number) * _SECONDS[unit] for number, unit in parts) or _AFTER_SCRIPT_LIMIT
