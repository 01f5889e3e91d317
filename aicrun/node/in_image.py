"""The command lines that run a command in an image. They then pass the fence as any user's would."""

import glob
import grp
import os
import re
import resource
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from aicrun import fs, installation, messages, programs, text, trace
from aicrun.containers import daemon, scratch
from aicrun.containers.engine import Engine
from aicrun.containers.gate import address
from aicrun.containers.images.flags import InImage, Mount
from aicrun.errors import Refusal, collected
from aicrun.probe import Probe, user_name

HOME = "/aicrun/home"
_PLACES = ("/var/tmp", "/tmp")  # as for the gate's socket, the engine must see them
_HELPERS = ("/usr/libexec", "/usr/lib", "/usr/local/libexec", "/usr/local/lib")
_STACK = 64 << 20
_CAP_SYS_RESOURCE = 1 << 24


class Setup(NamedTuple):
    """What a container gets, whichever engine makes it."""

    wish: InImage
    image: str
    directory: str
    mounts: tuple[Mount, ...]
    names: tuple[str, ...]  # of the variables that it takes from its client, so that no value is an argument
    memory: int = 0  # the job's limit, if it has one
    host_network: bool = False


def for_engine(engine: Engine, setup: Setup, mode: Sequence[str], command: Sequence[str]) -> list[str]:
    """The user's own options come last, and so win."""
    options = ["--rm", *_init(engine), *mode, "--pull=never", "--entrypoint=", f"--workdir={setup.directory}"]
    options += _identity(engine) if not setup.wish.as_root else ["--user=0:0"]
    # RCCL's ranks talk through /dev/shm. A tmpfs takes only what is used, and goes with the container.
    options.append(f"--shm-size={setup.memory or os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') // 2}")
    options += [f"--ulimit={name}={value}:{value}" for name, value in _limits(engine).items()]
    options += [f"--device={device}" for device in rdma_devices()]
    if setup.host_network and not any(re.match("--net(work)?(=|$)", word) for word in setup.wish.options):
        options.append("--network=host")
    options += [*map(_bind, setup.mounts), *(f"--env={name}" for name in setup.names)]
    return [*engine.argv, "run", *options, *setup.wish.options, setup.image, *command]


def for_apptainer(program: str, setup: Setup, scratch_folder: Path, command: Sequence[str]) -> list[str]:
    """Its variables come from `for_apptainers_client`. It is in the job's cgroup and network already."""
    options = [
        "--contain",
        "--ipc",
        "--cleanenv",
        "--no-eval",
        f"--workdir={scratch_folder}",
        f"--pwd={setup.directory}",
    ]
    options += ["--fakeroot"] if setup.wish.as_root else []
    mounts = [*setup.mounts, *(Mount(device, device) for device in rdma_devices())]
    options += [f"--bind={m.source}:{m.target}{':ro' if m.read_only else ''}" for m in mounts]
    return [program, "--quiet", "exec", *options, *setup.wish.options, setup.image, *command]


def for_apptainers_client(setup: Setup, env: Mapping[str, str]) -> dict[str, str | None]:
    return {f"{prefix}ENV_{name}": env[name] for name in setup.names for prefix in ("APPTAINER", "SINGULARITY")}


def rdma_devices() -> list[str]:
    return sorted(path for path in glob.glob("/dev/infiniband/*") if os.access(path, os.R_OK | os.W_OK))


def _init(engine: Engine) -> list[str]:
    """Podman's own is a package that is often left out."""
    if engine.kind == "docker" or any(os.path.exists(f"{folder}/podman/catatonit") for folder in _HELPERS):
        return ["--init"]
    if found := next(filter(None, map(programs.find, ("catatonit", "tini-static", "docker-init"))), None):
        return ["--init", f"--init-path={found}"]
    messages.warn("the container has no init to pass signals on, since podman's catatonit is not installed.")
    return []


def _identity(engine: Engine) -> list[str]:
    uid, gid, name = os.getuid(), os.getgid(), user_name()
    variables = [f"--env=HOME={HOME}", f"--env=USER={name}", f"--env=LOGNAME={name}"]
    home = f"--tmpfs={HOME}:exec,mode=1777"
    if engine.rootless:  # it maps the user to themselves, and names them
        return ["--userns=keep-id", f"--user={uid}:{gid}", home, *variables]
    if daemon.is_rootless(engine):  # its root is the user, and any other id would be a stranger to the user's files
        return ["--user=0:0", home, *variables]
    groups = [f"--group-add={group}" for group in sorted(set(os.getgroups()) - {gid})]
    return [f"--user={uid}:{gid}", *groups, *map(_bind, _user_files(uid, gid, name)), home, *variables]


def _user_files(uid: int, gid: int, name: str) -> list[Mount]:
    """The host's own /etc/passwd lacks the users of a directory service. These are the same for each of their runs."""
    groups = {0: "root", 65534: "nogroup"}
    for group in {gid, *os.getgroups()}:
        with trace.ignoring(KeyError):
            groups[group] = grp.getgrgid(group).gr_name
    users = {0: "root:x:0:0::/root:/bin/sh", 65534: "nobody:x:65534:65534::/:/bin/false"}
    users[uid] = f"{name}:x:{uid}:{gid}::{HOME}:/bin/sh"
    contents = {"passwd": list(users.values()), "group": [f"{groups[group]}:x:{group}:" for group in sorted(groups)]}
    return [Mount(_on_disk(file, "\n".join([*lines, ""])), f"/etc/{file}", True) for file, lines in contents.items()]


def _on_disk(name: str, content: str) -> str:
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
    """As much locked memory as the engine may grant. To ask for more would fail the start."""
    if engine.rootless:
        return {"memlock": resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]}
    probe, pid = Probe(), _daemon_of(engine)
    rights = re.search(r"CapBnd:\s*(\w+)", probe.read_or(f"/proc/{pid}/status"))
    if not daemon.is_rootless(engine) and (not rights or int(rights[1], 16) & _CAP_SYS_RESOURCE):
        return {"memlock": -1, "stack": _STACK}
    hard = re.search(r"Max locked memory +\w+ +(\w+)", probe.read_or(f"/proc/{pid}/limits"))
    return {"memlock": int(hard[1]) if text.is_number(hard[1]) else -1} if hard else {}


def _daemon_of(engine: Engine) -> int | str:
    """Where that is out of sight, this process's bounding set still shows what no process of the machine may have."""
    with trace.ignoring(OSError), socket.socket(socket.AF_UNIX) as link:
        link.connect(address.path_of(engine.endpoint()))
        return daemon.peer_of(link) or "self"
    return "self"


def _bind(mount: Mount) -> str:
    """The value is a line of CSV."""
    fields = [
        "type=bind",
        f"source={mount.source}",
        f"target={mount.target}",
        *(["readonly"] if mount.read_only else []),
    ]
    quoted = ('"{}"'.format(field.replace('"', '""')) if re.search('[",\n]', field) else field for field in fields)
    return f"--mount={','.join(quoted)}"
