"""run.json: what a record is of. It is written once, before anything else."""

import re
from typing import Literal, NamedTuple

from aicrun.records.identity import Process

Kind = Literal["exec", "submit", "run", "alloc"]
# bare: typed by the user. job script: the whole of a job that aicrun submitted. run command: the same, for `run`.
# task: one process of an srun that a shim has seen. nested: typed inside the command of another exec.
# step: sent into a live run by `step` or `shell`.
Role = Literal["bare", "job script", "run command", "task", "nested", "step"]
SCRIPT_ROLES: tuple[Role, ...] = ("job script", "run command")


class Header(NamedTuple):
    kind: Kind
    token: str
    command: tuple[str, ...]
    uid: int
    creator: Process
    stage: str = ""  # names the same work across runs, for node history
    url: str = ""
    artifacts: str = ""
    role: Role | None = None  # of an exec
    parent: str = ""  # the token of the exec above it, or for a script that of its submission
    job: str = ""  # for a script or task: the job that runs it
    rank: str = ""  # for a script: its node's, in that job
    serial: int = 1  # among the records that wanted one name, as the script of a requeued job does

    @property
    def is_script(self) -> bool:
        return self.role in SCRIPT_ROLES


def upgraded(header: Header, name: str) -> Header:
    """For an exec inside a run, written by aicrun 0.1, which kept these facts only in the folder's name."""
    if script := re.fullmatch(r"(\w+?)-(\d*)-([\w-]+)(?:\.(\d+))?", name):
        parent, job, rank, serial = script.groups()
        return header._replace(role="job script", parent=parent, job=job, rank=rank, serial=int(serial or 1))
    return header._replace(role="nested", parent=name.partition("_")[0])
