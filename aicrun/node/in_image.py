"""--in-image: run exec's command in a container, or an allocation's steps in one that they share.

The command line that is built here passes the fence as any user's would.
"""

import glob
import grp
import os
import re
import resource
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from aicrun import fs, installation, messages, programs, text, trace
from aicrun.containers import daemon, helpers, scratch, share, squash
from aicrun.containers.cli import launch
from aicrun.containers.context import Context
from aicrun.containers.engine import Engine, connection_variables, kind_of
from aicrun.containers.gate import address
from aicrun.containers.images import fetching
from aicrun.containers.images.flags import InImage, Mount
from aicrun.containers.images.job_images import JobImages
from aicrun.containers.images.store import Store
from aicrun.containers.owner import Launch, Owner
from aicrun.errors import AicrunError, Refusal, collected
from aicrun.gpus.model import Machine
from aicrun.node import fencing, image_folders
from aicrun.node.image_folders import HOME
from aicrun.node.roles import Work
from aicrun.probe import Probe, user_name
from aicrun.records.record import Record
from aicrun.records.verdict import Finding, Verdict
from aicrun.runs import environment
from aicrun.runs.watch import Ended
from aicrun.waiting import Pause
from aicrun.worktrees import worktree

_PLACES = ("/var/tmp", "/tmp")  # as for the gate's socket, the engine must see them
_HELPERS = ("/usr/libexec", "/usr/lib", "/usr/local/libexec", "/usr/local/lib")
_STACK = 64 << 20
_CAP_SYS_RESOURCE = 1 << 24
_PASSED = (
    r"(SLURM|SLURMD|SPUR|SPURD|PET|NCCL|RCCL|GLOO)_.*|AICRUN_(RUN|EXEC|GPU_\w+|ARTIFACTS|SCRATCH|WORKTREE|PORT_\d+)"
    r"|MASTER_(ADDR|PORT)|NNODES|NODE_RANK|GPUS_PER_NODE|TERM|GIT_CEILING_DIRECTORIES"
)
_CREDENTIALS = ("SLURM_JWT", "SPUR_AUTH_TOKEN")
_CALLING_FOR_SRUN = ("SLURM_JOBID", "SLURM_TASKS_PER_NODE")  # to Open MPI and to MPICH, though an image has none
_IDLING = ("sh", "-c", "while :; do sleep 3600; done")
_START_TIMEOUT = 300
# An engine leaves the processes of an `exec` running when its client ends. They are known by their exec's token.
# The oldest are signalled first, or a shell could see its child die and go on to its next line.
_ENDING = """
born() { pid=$1; read -r stat <"/proc/$pid/stat" && set -- ${stat##*) } && echo "${20} $pid"; }
members() {
    for p in /proc/[0-9]*; do grep -qs "$0" $p/environ && born ${p#/proc/}; done | sort -k1,1n -k2,2n | cut -d' ' -f2
}
kill -TERM $(members); left=$1
while [ $left -gt 0 ] && [ "$(members)" ]; do sleep 0.1; left=$((left - 1)); done
for round in 1 2 3; do pids=$(members); [ "$pids" ] || break; kill -KILL $pids; done
"""


class Setup(NamedTuple):
    """What a container gets, whichever engine makes it."""

    flags: InImage
    image: str
    directory: str
    mounts: tuple[Mount, ...]
    names: tuple[str, ...]  # of the variables that it takes from its client, so that no value is an argument
    memory: int = 0  # the job's limit, if it has one
    host_network: bool = False


class Runtime(NamedTuple):
    """The program that runs the image."""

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
        return next((runtime for runtime in found if runtime.is_usable), found[0])

    @property
    def is_usable(self) -> bool:
        """Whether the user may use it or has named it. That counts even if it is down: a tag may differ elsewhere."""
        endpoint = self.engine.endpoint() if self.engine else ""
        return endpoint != address.DEFAULT_SOCKET or os.access(address.path_of(endpoint), os.W_OK)


class ImageLauncher:
    """An image with its runtime, ready to run commands. With no record it is a dry run, which fetches nothing."""

    def __init__(self, flags: InImage, record: Record | None) -> None:
        self.flags, self.record = flags, record
        self.runtime, self.image = Runtime.here(), flags.image

    def fetch(self, owner: Owner, artifacts: str, pause: Pause) -> None:
        """Bring the image to this node, and note the name that it has here."""
        state = owner.context.settings.path("state_dir")
        name, archive = self.flags.image, self.flags.path(artifacts) if self.flags.is_path else ""
        if engine := self.runtime.engine:
            self.image = fetching.for_engine(engine, name, archive, JobImages(Store(engine), owner), state, pause)
        else:
            self.image = fetching.for_apptainer(self.runtime.program, name, archive, state, pause)

    def setup(self, context: Context, env: Mapping[str, str]) -> Setup:
        """Return the folders, variables and limits that the container gets."""
        directory = os.getcwd()
        folders = [env.get("AICRUN_WORKTREE", ""), env.get("GITHUB_WORKSPACE", ""), directory]
        folders += [env.get("AICRUN_ARTIFACTS", ""), self._scratch()]
        memory = share.of_job(context.allocation, Probe()).memory
        names = (*_variables_in(env), *(name for name in self.flags.forwarded if name in env))
        is_spread = context.allocation.node_count > 1 or env.get("NNODES", "1") != "1"
        added = image_folders.planned(self.flags, context, env)
        mounts = (*_covering(folders, added), *added)
        if self.record:
            mounts = image_folders.make(mounts, self.flags, context, self.record, self.runtime.engine)
        return Setup(self.flags, self.image, directory, mounts, names, memory, is_spread)

    def fenced(
        self, setup: Setup, owner: Owner, mode: Sequence[str], command: Sequence[str], env: Mapping[str, str]
    ) -> Launch:
        """Return the fenced command line that runs `command`. `mode` holds options such as --detach."""
        if engine := self.runtime.engine:
            return _through_fence(_engine_line(engine, setup, mode, command), owner)
        return _in_apptainer(self.runtime.program, setup, owner, command, env)

    def owner(self, context: Context, machine: Machine) -> Owner:
        """Return the container's owner. It has the gate, whose start takes time, only for a user's option or mount."""
        is_plain = all(mount.is_cache for mount in self.flags.with_defaults(context.settings).mounts)
        gates = () if is_plain and not self.flags.options else context.gates
        context = context._replace(gates=gates, share=share.of_job(context.allocation, Probe()))
        return Owner(context, machine, self.record, direct=True)

    def _scratch(self) -> str:
        """Return the folder of a CI job's temporary files, unless root_squash would keep the engine from it."""
        folder = worktree.scratch_of(self.record.root) if self.record else None
        return str(folder) if folder and folder.is_dir() and not squash.obstacle_to(folder) else ""


class SharedContainer(NamedTuple):
    """The one container that an allocation's steps enter.

    Apptainer has none to enter. Its image cannot be changed, so its steps share only folders.
    """

    program: str
    engine: Engine | None
    setup: Setup
    id: str = ""

    @staticmethod
    def start(launcher: ImageLauncher, context: Context, machine: Machine, env: Mapping[str, str]) -> None:
        """Start the container, and put it on file for the steps."""
        assert launcher.record
        worktree.scratch_of(launcher.record.root).mkdir(exist_ok=True)
        container = SharedContainer(*launcher.runtime, launcher.setup(context, env))
        if container.engine:
            fenced = launcher.fenced(container.setup, launcher.owner(context, machine), ["--detach"], _IDLING, env)
            reply = programs.call(
                fenced.argv, env=environment.changed(dict(fenced.changes), env), timeout=_START_TIMEOUT
            )
            if reply.code:
                raise Refusal(f"the container from {launcher.flags.image} did not start.", reply.complaint)
            container = container._replace(id=reply.out.split()[-1])
        launcher.record.write("box", container)

    @staticmethod
    def of(host: Record) -> "SharedContainer | None":
        return host.read("box", SharedContainer)

    def entering(self, owner: Owner, command: Sequence[str], names: Sequence[str], env: Mapping[str, str]) -> Launch:
        """Return the fenced command line that runs `command` inside, with the variables `names`."""
        passed = tuple(dict.fromkeys([*_variables_in(env), *names, *self.setup.flags.forwarded]))
        setup = self.setup._replace(directory=os.getcwd(), names=tuple(name for name in passed if name in env))
        if self.engine is None:
            return _in_apptainer(self.program, setup, owner, command, env)
        options = [*interactive(), f"--workdir={setup.directory}", *(f"--env={name}" for name in setup.names)]
        return _through_fence([self.program, "exec", *options, self.id, *command], owner)

    def end_processes(self, token: str, grace: float) -> None:
        """End the processes that the step with this token has inside."""
        if self.engine:
            with trace.ignoring(AicrunError):  # they still go with the container
                command = ("sh", "-c", _ENDING, token, str(round(grace * 10)))
                self.engine.call("exec", self.id, *command, timeout=2 * grace + 30, lengthy=True)


def fetch(
    work: Work, context: Context, machine: Machine, record: Record, artifacts: str, pause: Pause
) -> ImageLauncher:
    """Bring the work's image to this node. Raise `Ended` if the node's disk is full."""
    assert work.image
    launcher = ImageLauncher(work.image, record)
    try:
        launcher.fetch(Owner(context, machine, record, direct=True), artifacts, pause)
    except fetching.DiskFull as error:
        advice = "Free some space there: `aicrun cleanup --orphans` removes the images that aicrun has brought."
        full = Finding("disk-full", "node", "the disk that holds this node's images is full.", error.args[1], advice)
        raise Ended(Verdict.infrastructure("health", error.args[0])._replace(findings=(full,))) from None
    return launcher


def fence(
    work: Work, launcher: ImageLauncher, context: Context, machine: Machine, env: Mapping[str, str], *, shared: bool
) -> fencing.Fenced:
    """Return the command that runs the work in its image. If that is `shared`, start it for the steps to enter."""
    assert launcher.record
    if shared:
        SharedContainer.start(launcher, context, machine, env)
        return fencing.fence(work, context, machine, launcher.record)
    setup, owner = launcher.setup(context, env), launcher.owner(context, machine)
    fenced = launcher.fenced(setup, owner, interactive(), work.command, env)
    return fencing.Fenced(fenced.argv, {**environment.without_shims(), **fenced.changes})


def enter(
    work: Work, host: Record, context: Context, machine: Machine, record: Record, env: Mapping[str, str]
) -> fencing.Fenced:
    """Return the command that runs a step in the container of its allocation, whose record is `host`."""
    container = SharedContainer.of(host)
    assert container
    fenced = container.entering(Owner(context, machine, record, direct=True), work.command, work.forwarded, env)
    return fencing.Fenced(fenced.argv, {**environment.without_shims(), **fenced.changes})


def interactive() -> list[str]:
    """Return the options that connect the container to our input and terminal."""
    return ["--interactive", *(["--tty"] if os.isatty(0) and os.isatty(1) else [])]


def _through_fence(argv: Sequence[str], owner: Owner) -> Launch:
    fenced = launch.prepare(argv, owner)
    assert fenced, "every runtime has an adapter"
    return fenced


def _in_apptainer(program: str, setup: Setup, owner: Owner, command: Sequence[str], env: Mapping[str, str]) -> Launch:
    """Return the fenced apptainer command. Its /tmp is in the run's folder, which an allocation's steps share."""
    fenced = _through_fence(_apptainer_line(program, setup, Path(owner.context.run_folder), command), owner)
    return fenced._replace(changes={**fenced.changes, **_apptainer_variables(setup, env)})


def _variables_in(env: Mapping[str, str]) -> list[str]:
    """Return the names of the variables that a container gets unasked. None may break what works without it."""
    withheld = {*_CREDENTIALS, *_CALLING_FOR_SRUN}
    if env.get("SLURM_STEP_NUM_TASKS", "1") == "1":  # Lightning would leave its workers to srun
        withheld.add("SLURM_NTASKS")
    if env.get("SLURM_JOB_NUM_NODES", "1") == env.get("NNODES", "1") == "1":  # the node's interfaces are not inside
        withheld |= {"NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"}
    passed = (name for name in env if re.fullmatch(_PASSED, name) and name not in withheld)
    return sorted([*passed, *environment.into_scratch(env)])


def _covering(folders: Sequence[str], given: Sequence[Mount]) -> list[Mount]:
    """Return a mount for each folder at its own path, unless one above it or one of the user's covers that."""
    chosen: list[str] = []
    for folder in sorted(set(folders) - {"", "/", *(mount.target for mount in given)}, key=len):
        if os.path.isdir(folder) and not any(Path(folder).is_relative_to(above) for above in chosen):
            chosen.append(folder)
    return [Mount(folder, folder) for folder in chosen]


def _engine_line(engine: Engine, setup: Setup, mode: Sequence[str], command: Sequence[str]) -> list[str]:
    """Return the command line for docker or podman. The user's own options come last, and so win."""
    options = ["--rm", *_init(engine), *mode, "--pull=never", "--entrypoint=", f"--workdir={setup.directory}"]
    options += _identity(engine) if not setup.flags.as_root else ["--user=0:0"]
    # RCCL's ranks talk through /dev/shm. A tmpfs takes only what is used, and goes with the container.
    options.append(f"--shm-size={setup.memory or os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') // 2}")
    options += [f"--ulimit={name}={value}:{value}" for name, value in _limits(engine).items()]
    options += [f"--device={device}" for device in _rdma_devices()]
    if setup.host_network and not any(re.match("--net(work)?(=|$)", word) for word in setup.flags.options):
        options.append("--network=host")
    options += [*map(_bind, setup.mounts), *(f"--env={name}" for name in setup.names)]
    return [*engine.argv, "run", *options, *setup.flags.options, setup.image, *command]


def _apptainer_line(program: str, setup: Setup, scratch_folder: Path, command: Sequence[str]) -> list[str]:
    """Return the command line for apptainer, which is in the job's cgroup and network already."""
    options = ["--contain", "--ipc", "--cleanenv", "--no-eval"]
    options += [f"--workdir={scratch_folder}", f"--pwd={setup.directory}"]
    options += ["--fakeroot"] if setup.flags.as_root else []
    mounts = [*setup.mounts, *(Mount(device, device) for device in _rdma_devices())]
    options += [f"--home={m.source}:{HOME}" for m in mounts if m.target == HOME]
    options += [f"--bind={m.source}:{m.target}{':ro' if m.read_only else ''}" for m in mounts if m.target != HOME]
    return [program, "--quiet", "exec", *options, *setup.flags.options, setup.image, *command]


def _apptainer_variables(setup: Setup, env: Mapping[str, str]) -> dict[str, str | None]:
    """Return the variables by which apptainer's client sets those of the container."""
    return {f"{prefix}ENV_{name}": env[name] for name in setup.names for prefix in ("APPTAINER", "SINGULARITY")}


def _rdma_devices() -> list[str]:
    return sorted(path for path in glob.glob("/dev/infiniband/*") if os.access(path, os.R_OK | os.W_OK))


def _init(engine: Engine) -> list[str]:
    """Return the options for an init process. Podman's own is a package that is often left out."""
    if engine.kind == "docker" or any(os.path.exists(f"{folder}/podman/catatonit") for folder in _HELPERS):
        return ["--init"]
    if found := next(filter(None, map(programs.find, ("catatonit", "tini-static", "docker-init"))), None):
        return ["--init", f"--init-path={found}"]
    messages.warn("the container has no init to pass signals on, since podman's catatonit is not installed.")
    return []


def _identity(engine: Engine) -> list[str]:
    """Return the options that make the container's user the caller, with a name and a home."""
    uid, gid, name = os.getuid(), os.getgid(), user_name()
    variables = [f"--env=HOME={HOME}", f"--env=USER={name}", f"--env=LOGNAME={name}"]
    if engine.rootless:  # it maps the user to themselves, and names them
        return ["--userns=keep-id", f"--user={uid}:{gid}", *variables]
    if daemon.is_rootless(engine):  # its root is the user, and any other id would be a stranger to the user's files
        return ["--user=0:0", *variables]
    groups = [f"--group-add={group}" for group in sorted(set(os.getgroups()) - {gid})]
    return [f"--user={uid}:{gid}", *groups, *map(_bind, _user_files(uid, gid, name)), *variables]


def _user_files(uid: int, gid: int, name: str) -> list[Mount]:
    """Return mounts for /etc/passwd and /etc/group. The host's own lack the users of a directory service."""
    groups = {0: "root", 65534: "nogroup"}
    for group in {gid, *os.getgroups()}:
        with trace.ignoring(KeyError):  # the group has no name
            groups[group] = grp.getgrgid(group).gr_name
    users = {0: "root:x:0:0::/root:/bin/sh", 65534: "nobody:x:65534:65534::/:/bin/false"}
    users[uid] = f"{name}:x:{uid}:{gid}::{HOME}:/bin/sh"
    contents = {"passwd": list(users.values()), "group": [f"{groups[group]}:x:{group}:" for group in sorted(groups)]}
    return [Mount(_on_disk(file, "\n".join([*lines, ""])), f"/etc/{file}", True) for file, lines in contents.items()]


def _on_disk(name: str, content: str) -> str:
    """Return the path of a file with this content that the engine can see. The user's runs share it."""
    troubles: list[str] = []
    for home in scratch.homes(_PLACES):
        path = home / f"{name}-{text.digest(content)}"
        with collected(troubles):
            scratch.claim(home)
            if not path.exists():
                fs.publish_with_folder(path, content.encode(), 0o644)
            installation.touch_if_old(path, path.stat())
            return str(path)
    raise Refusal("there is no place for the file that gives you a name in the image.", *troubles, "Try --as-root.")


def _limits(engine: Engine) -> dict[str, int]:
    """Return the ulimits, with as much locked memory as the engine may grant. To ask for more would fail the start."""
    if engine.rootless:
        return {"memlock": resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]}
    # If the daemon is out of sight, our own bounding set still shows what no process of the machine may have.
    probe, pid = Probe(), daemon.pid_of(engine) or "self"
    rights = re.search(r"CapBnd:\s*(\w+)", probe.read_or(f"/proc/{pid}/status"))
    if not daemon.is_rootless(engine) and (not rights or int(rights[1], 16) & _CAP_SYS_RESOURCE):
        return {"memlock": -1, "stack": _STACK}
    hard = re.search(r"Max locked memory +\w+ +(\w+)", probe.read_or(f"/proc/{pid}/limits"))
    return {"memlock": int(hard[1]) if text.is_number(hard[1]) else -1} if hard else {}


def _bind(mount: Mount) -> str:
    return helpers.bind(mount.source, mount.target, *(["readonly"] if mount.read_only else []))
