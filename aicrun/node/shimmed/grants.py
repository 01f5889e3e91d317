"""Learning the id of a job that srun or salloc was granted. Unlike sbatch, they do not print it for their caller."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NoReturn

from aicrun import programs, trace
from aicrun.errors import AicrunError
from aicrun.node.shimmed import foreground
from aicrun.records.record import Record
from aicrun.runs import submissions
from aicrun.schedulers import detect
from aicrun.settings import Settings

_ANNOUNCEMENT = re.compile(rb"salloc: (?:Pending|Granted) job allocation (\d+)")


def reporting(root: Record, token: str, command: Sequence[str]) -> list[str]:
    """The command, made to put its job on file first."""
    return programs.myself("_granted", str(root.path), token, *command)


def serve(root_path: str, token: str, *command: str) -> NoReturn:
    """Inside the new job. Of its tasks only the first reports."""
    if os.environ.get("SLURM_PROCID", "0") == "0" and (job_id := os.environ.get("SLURM_JOB_ID")):
        _note(Record(Path(root_path)), token, job_id)
    programs.become(command, os.environ)


def overhear(
    root: Record, token: str, salloc: Sequence[str], env: Mapping[str, str], *, quiet: bool
) -> submissions.Exit:
    """`salloc --no-shell` starts nothing that could report. It names its job on stderr, unless it is told --quiet."""

    def relay(stderr: IO[bytes]) -> None:
        for line in stderr:
            if announced := _ANNOUNCEMENT.match(line):
                _note(root, token, announced[1].decode())
            if not quiet or b"error" in line:
                sys.stderr.buffer.write(line)
                sys.stderr.flush()

    return foreground.run(salloc, env, relay)


def _note(root: Record, token: str, job_id: str) -> None:
    with trace.ignoring(AicrunError, OSError):  # the job's comment may still lead to it
        submission = root.submission(token)
        if submission and not submission.job.id:
            job = submission.job._replace(id=job_id)
            submissions.note_id(root, submission._replace(job=job), detect.of_job(job, Settings()))
