"""Jobs whose script the scheduler runs in a container, as pyxis and SPUR do.

The image need not have a Python, so no exec runs there. The scheduler confines such a job, and says how it ended.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from aicrun import options, text
from aicrun.options import Option
from aicrun.records import files, fresh
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import payload, spur_script
from aicrun.schedulers import batch
from aicrun.schedulers.base import Scheduler

_OPTIONS = ("container", "container-image", "container-name")
_VARIABLES = ("PYXIS_CONTAINER_IMAGE", "PYXIS_CONTAINER_NAME")
_CODES = "/.aicrun-codes"
# SPUR may run the script on every node, with a shell whatever its first line says, and reports only one node's code.
_ON_SPUR = """\
(eval "$(printf '{script}')")
code=$?
echo $code >{codes}/$SPUR_JOB_ID-$SPUR_NODE_RANK
exit $code"""


def is_asked_for(given: Sequence[Option], env: Mapping[str, str], variable: str = "SBATCH_CONTAINER") -> bool:
    """`variable` is the one by which this command of Slurm takes --container."""
    return bool(options.last(given, *_OPTIONS) or any(map(env.get, (variable, *_VARIABLES))))


def write(root: Record, token: str, scheduler: Scheduler, source: str, header: Sequence[str]) -> tuple[str, list[str]]:
    """The script to submit, and the options that it needs."""
    first = source.partition("\n")[0] if source.startswith("#!") else "#!/bin/sh"
    body = batch.body(source)
    if scheduler.name != "spur":
        return payload.save_script(root, token, os.fsencode("\n".join([first, *header, body]))), []
    _codes(root, token).mkdir(parents=True)
    ours = _ON_SPUR.format(script=spur_script.escaped(body), codes=_CODES)
    path = payload.save_script(root, token, spur_script.text(token, [first, *header], ours, source))
    return path, [f"--container-mounts={_codes(root, token)}:{_CODES}"]


def verdicts(root: Record, token: str, job_id: str) -> list[Verdict] | None:
    """One for each node that has told its code. None where the scheduler's word is enough."""
    folder = _codes(root, token)
    if not fresh.exists(folder):
        return None
    codes = (fresh.text(folder / name).strip() for name in files.names(folder) if name.startswith(f"{job_id}-"))
    return [Verdict.of_command(int(code)) for code in codes if text.is_number(code)]


def _codes(root: Record, token: str) -> Path:
    return root.path / "codes" / token
