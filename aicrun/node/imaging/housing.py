"""An exec's command in an image: which engine, which folders and variables, and the fenced line."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from aicrun import programs
from aicrun.containers import share, squash
from aicrun.containers.cli import launch
from aicrun.containers.context import Context
from aicrun.containers.engine import Engine, connection_variables, kind_of
from aicrun.containers.gate import address
from aicrun.containers.images import fetching
from aicrun.containers.images.flags import InImage, Mount
from aicrun.containers.images.job_images import JobImages
from aicrun.containers.images.store import Store
from aicrun.containers.owner import Launch, Owner
from aicrun.errors import Refusal
from aicrun.gpus.model import Machine
from aicrun.node import in_image
from aicrun.node.in_image import Setup
from aicrun.probe import Probe
from aicrun.records.record import Record
from aicrun.schedulers.base import Pause
from aicrun.worktrees import worktree

_PASSED = (
    r"(SLURM|SLURMD|SPUR|SPURD|PET|NCCL|RCCL|GLOO)_.*|AICRUN_(RUN|EXEC|GPU_\w+|ARTIFACTS|WORKTREE|PORT_\d+)"
    r"|MASTER_(ADDR|PORT)|NNODES|NODE_RANK|GPUS_PER_NODE|TERM|GIT_CEILING_DIRECTORIES"
)
_CREDENTIALS = ("SLURM_JWT", "SPUR_AUTH_TOKEN")


class Runtime(NamedTuple):
    program: str
    engine: Engine | None  # None for apptainer

    @staticmethod
    def here() -> "Runtime":
        """Return the first runtime that the user has chosen or may use, or else the first that is installed."""
        env = connection_variables(os.environ)
        paths = filter(None, map(programs.find, ("docker", "podman")))
        engines = [
            Engine(kind_of(path), (path,), env, kind_of(path) == "podman" and os.getuid() != 0) for path in paths
        ]
        found = [Runtime(engine.argv[0], engine) for engine in engines]
        found += [Runtime(path, None) for path in filter(None, map(programs.find, ("apptainer", "singularity")))]
        if not found:
            raise Refusal(f"--in-image needs docker, podman or apptainer, and {os.uname().nodename} has none on PATH.")
        return next((runtime for runtime in found if runtime.counts), found[0])

    @property
    def counts(self) -> bool:
        """An engine that the user has named counts even if it is down: in another, a tag may be another image."""
        endpoint = self.engine.endpoint() if self.engine else ""
        return endpoint != address.DEFAULT_SOCKET or os.access(address.path_of(endpoint), os.W_OK)


class Housing:
    """With no record it is a dry run, which fetches nothing."""

    def __init__(self, wish: InImage, record: Record | None) -> None:
        self.wish, self.record = wish._replace(mounts=tuple(mount.here() for mount in wish.mounts)), record
        self.runtime, self.image = Runtime.here(), wish.image

    def fetch(self, owner: Owner, artifacts: str, pause: Pause) -> None:
        state = owner.context.settings.path("state_dir")
        name, archive = self.wish.image, self.wish.path(artifacts) if self.wish.is_path else ""
        if engine := self.runtime.engine:
            self.image = fetching.for_engine(engine, name, archive, JobImages(Store(engine), owner), state, pause)
        else:
            self.image = fetching.for_apptainer(self.runtime.program, name, archive, state, pause)

    def setup(self, context: Context, env: Mapping[str, str]) -> Setup:
        directory = os.getcwd()
        folders = [env.get("AICRUN_WORKTREE", ""), env.get("GITHUB_WORKSPACE", ""), directory]
        folders += [env.get("AICRUN_ARTIFACTS", ""), self._scratch()]
        memory = share.of_job(context.allocation, Probe()).memory
        names = (*variables_in(env), *(name for name in self.wish.forwarded if name in env))
        is_spread = context.allocation.node_count > 1 or env.get("NNODES", "1") != "1"
        mounts = (*_covering(folders, self.wish.mounts), *self.wish.mounts)
        return Setup(self.wish, self.image, directory, mounts, names, memory, is_spread)

    def fenced(
        self, setup: Setup, owner: Owner, mode: Sequence[str], command: Sequence[str], env: Mapping[str, str]
    ) -> Launch:
        if engine := self.runtime.engine:
            return through_fence(in_image.for_engine(engine, setup, mode, command), owner)
        return in_apptainer(self.runtime.program, setup, owner, command, env)

    def owner(self, context: Context, machine: Machine) -> Owner:
        """Our own line needs nothing of the gate, whose start takes time. A user's option or mount may."""
        gates = context.gates if self.wish.options or self.wish.mounts else ()
        context = context._replace(gates=gates, share=share.of_job(context.allocation, Probe()))
        return Owner(context, machine, self.record, direct=True)

    def _scratch(self) -> str:
        """A CI job's temporary files, unless root_squash would keep the engine from them, and so fail the start."""
        folder = worktree.scratch_of(self.record.root) if self.record else None
        return str(folder) if folder and folder.is_dir() and not squash.obstacle_to(folder) else ""


def variables_in(env: Mapping[str, str]) -> list[str]:
    return sorted(name for name in env if re.fullmatch(_PASSED, name) and name not in _CREDENTIALS)


def interactive() -> list[str]:
    return ["--interactive", *(["--tty"] if os.isatty(0) and os.isatty(1) else [])]


def in_apptainer(program: str, setup: Setup, owner: Owner, command: Sequence[str], env: Mapping[str, str]) -> Launch:
    """Its /tmp and home are in a folder of the run's, which an allocation's steps share."""
    folder = Path("SCRATCH")
    if owner.record:
        folder = worktree.scratch_of(owner.record.root) / f"apptainer-{owner.context.allocation.node}"
        folder.mkdir(parents=True, exist_ok=True)
    fenced = through_fence(in_image.for_apptainer(program, setup, folder, command), owner)
    return fenced._replace(changes={**fenced.changes, **in_image.for_apptainers_client(setup, env)})


def through_fence(argv: Sequence[str], owner: Owner) -> Launch:
    fenced = launch.prepare(argv, owner)
    assert fenced, "every runtime has an adapter"
    return fenced


def _covering(folders: Sequence[str], given: Sequence[Mount]) -> list[Mount]:
    """Each at its own path, unless a folder above it is mounted so, or the user has put something else there."""
    chosen: list[str] = []
    for folder in sorted(set(folders) - {"", "/", *(mount.target for mount in given)}, key=len):
        if os.path.isdir(folder) and not any(Path(folder).is_relative_to(above) for above in chosen):
            chosen.append(folder)
    return [Mount(folder, folder) for folder in chosen]
