"""What an exec is asked to do."""

import os
from typing import NamedTuple

from aicrun.containers import shims
from aicrun.containers.images.flags import InImage
from aicrun.records.record import Record, Role


class Script(NamedTuple):
    """Which job's script an exec is."""

    submission: str  # its token
    job: str
    rank: str


class Work(NamedTuple):
    command: tuple[str, ...]
    gpus: int | None = None
    keep_job: bool = False
    repo: str = ""
    ref: str = ""
    stage: str = ""
    role: Role = "bare"  # which becomes `nested` if there turns out to be an exec above
    script: Script | None = None
    streamed: bool = False  # somebody follows its output
    owns_log: bool = False  # and yet the command writes to the file itself
    on_head: bool = False  # of a cluster, where it owns no GPU
    within: Record | None = None  # on a plain host: the exec under which its run was started
    stands_in: bool = False  # aicrun has put it between a scheduler and that one's script or task
    keeps: bool = False  # what its command starts lasts until the job, CI job, login session or exec above ends
    image: InImage | None = None  # to run it in
    enters_box: bool = False  # or it is a step, and its allocation has a container for it
    forwarded: tuple[str, ...] = ()  # the names of the variables that the step takes in there
    is_rank: bool = False  # of --per-node
    serves_steps: bool = False  # its command is the step server, and no work of the user's

    @property
    def lets_shells_in(self) -> bool:
        """An allocation's own server does that for it."""
        return self.role not in ("task", "step") and not self.serves_steps

    @property
    def may_be_container(self) -> bool:
        """The adapters are imported only for a command that can need them."""
        if self.image or self.enters_box:  # whatever it names is inside that
            return False
        words = (word for argument in self.command for word in argument.split())
        return any(os.path.basename(word) in shims.CONTAINER_PROGRAMS for word in words)
