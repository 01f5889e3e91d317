"""A job's own scontrol and squeue. Scripts find their folder by the job's command, and Slurm knows only ours."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence

from aicrun import programs
from aicrun.records.record import Record
from aicrun.runs.batch_script import Payload


def answer(argv: Sequence[str], root: Record | None) -> int:
    if root is None:
        programs.become(argv, os.environ)
    ours = re.escape(os.fsencode(root.path / "scripts")) + rb"/([0-9a-f]{16})(?![\w.])"

    def as_submitted(found: re.Match[bytes]) -> bytes:
        payload = root.try_read(f"payloads/{found[1].decode()}", Payload)
        return os.fsencode(payload.submitted_as) if payload and payload.submitted_as else found[0]

    with subprocess.Popen(argv, stdout=subprocess.PIPE, close_fds=False) as process:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        for line in process.stdout or ():
            sys.stdout.buffer.write(re.sub(ours, as_submitted, line))
            sys.stdout.buffer.flush()
    return programs.exit_code(process.returncode)
