"""A plain host: GPUs are shared out by locks, and a job is a process in its own session."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from aicrun import text
from aicrun.errors import Unreachable
from aicrun.gpus.model import Machine
from aicrun.records import files, heartbeat, nfs
from aicrun.records.identity import Job, Process, environment_of
from aicrun.schedulers.base import Allocation, JobStatus, Scheduler, tag
from aicrun.settings import Settings

# The shell waits for a line, so the job is on file before it does anything. It outlives a TERM to keep the status.
_JOB = 'read -r go || exit; trap : TERM; sh "$1" <&3 3<&-; echo $? >"$2.new" && mv "$2.new" "$2"'


class _Started(NamedTuple):
    job: Job
    process: Process


class Local(Scheduler):
    """It also runs the command of `aicrun run`, so that the session can follow that like any other job."""

    name = "local"
    uses_locks = True

    def allocation(self, machine: Machine) -> Allocation:
        """What this host has to share out. None of it is ours before it is locked."""
        evidence = f"no scheduler; this host has {text.count(len(machine.reachable), 'GPU')}"
        return Allocation(self.name, self.probe.host, machine.reachable, (evidence,))

    def submit(self, job: Job, script: str, argv: Sequence[str], env: Mapping[str, str], *arguments: str) -> Job:
        job = job._replace(id=job_id_for(job.token))
        folder = _folder(self.settings, job.id)
        folder.mkdir(parents=True)
        heartbeat.beat(beat_file(self.settings, job.id))
        output = next(word for word in argv if word.startswith("--output=")).removeprefix("--output=")
        gate, opener = os.pipe()
        with open(output, "ab") as log, open(opener, "wb") as go:
            shell = subprocess.Popen(
                ["/bin/sh", "-c", f"exec 3<&0 </dev/fd/{gate}; {_JOB}", "aicrun-job", script, str(folder / "exit")],
                stdout=log,
                stderr=log,
                env=env,
                pass_fds=[gate],
                start_new_session=True,
            )
            os.close(gate)
            if process := Process.of(shell.pid):
                files.write(folder / "job.json", _Started(job, process))
                go.write(b"\n")
        return job

    def lookup(self, job_id: str, cluster: str = "") -> list[JobStatus]:
        folder = _folder(self.settings, job_id)
        started = files.read(folder / "job.json", _Started)
        if started is None:
            return []
        alive = started.process.alive()
        if alive is None and (stopped := heartbeat.has_stopped(beat_file(self.settings, job_id))) is not None:
            alive = not stopped
        cancelled, code = nfs.exists(folder / "cancelled"), nfs.text(folder / "exit").strip()
        if cancelled and (text.is_number(code) or alive is False):
            state = "CANCELLED"
        elif text.is_number(code):
            state = "FAILED" if int(code) else "COMPLETED"
        elif alive is None:
            raise Unreachable(f"job {job_id} is a process on {started.process.host}, and cannot be seen from here.")
        elif alive:
            state = "COMPLETING" if cancelled else "RUNNING"
        else:
            state = "NODE_FAIL"
        final = state not in ("RUNNING", "COMPLETING")
        status = JobStatus(job_id, started.job.user, state, final, nodes=started.process.host)
        exit_code = int(code) if text.is_number(code) else 0
        return [status._replace(comment=tag(started.job.token), submitted=started.job.token, exit_code=exit_code)]

    def find(self, token: str) -> list[str]:
        return [status.id for status in self.lookup(job_id_for(token))]

    def send_cancel(self, job_ids: Sequence[str], cluster: str) -> None:
        for job_id in job_ids:
            if started := files.read(_folder(self.settings, job_id) / "job.json", _Started):
                try:
                    (_folder(self.settings, job_id) / "cancelled").touch()
                finally:  # a full disk must not keep the job alive
                    started.process.signal(signal.SIGTERM, group=True)


def restore_environment() -> None:
    """For a job's script. The shell that waits for it has the variables whole, but does not pass them all on."""
    if whole := environment_of(os.getppid()):
        os.environ.clear()
        os.environ.update({name: value for name, value in whole.items() if name})


def beat_file(settings: Settings, job_id: str) -> Path:
    """The job's exec touches it, for a session that has adopted the run on another login node."""
    return _folder(settings, job_id) / "beat"


def remove_job(settings: Settings, job: Job) -> None:
    """Remove the files of a job that has ended, if it was a local one."""
    if job.scheduler == Local.name and text.is_number(job.id):
        folder = _folder(settings, job.id)
        for name in ("job.json", "exit", "cancelled", "beat"):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def _folder(settings: Settings, job_id: str) -> Path:
    return settings.path("state_dir") / "local" / text.slug(job_id)


def job_id_for(token: str) -> str:
    """Derived, so that no counter has to be shared and the job can be found by its token alone."""
    return str(int(token, 16) % 9_000_000_000 + 1_000_000_000)
