"""aicrun's own containers, and the image that they and the guard run in.

A helper is short-lived. It runs a program with rights that the user lacks, or asks what the site allows. The image
holds the host's Python and a few programs, so it needs no registry.
"""

import contextlib
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from aicrun import locks, programs, trace
from aicrun.containers import daemon, labels
from aicrun.containers.engine import Engine
from aicrun.containers.mounts import DaemonView
from aicrun.containers.request import Request
from aicrun.errors import AicrunError, Refusal, Unreachable
from aicrun.waiting import Wait

IMAGE = "localhost/aicrun-guard:2"  # Nodes keep it, so a change of what it holds needs the next number.
PYTHON = "/usr/bin/python3"
TREE = "/tree"  # where a helper finds the folder that it works on
MODULES = ("contextlib", "json", "os", "re", "socket", "subprocess", "sys", "time")  # what the guard imports
_ENCODINGS = ("encodings.ascii", "encodings.latin_1", "encodings.utf_8")  # The container's locale is not ours.
_PROGRAMS = ("chmod", "chown", "find", "mkdir", "rmdir", "sh", "touch", "true")
_DEFAULT_CAPABILITIES = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE", "NET_RAW"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
)
_LOCK_TIMEOUT = 20


def run(
    engine: Engine, folder: str, command: Sequence[str], *options: str, capabilities: Sequence[str] = ()
) -> programs.Reply:
    """Run one of the programs of aicrun's image, in a container that has the folder as TREE."""
    make_image(engine)
    program, *arguments = command
    source = DaemonView.of(engine).path_of(folder) or folder
    container = [*options, bind(source, TREE), *run_options(engine, capabilities=capabilities)]
    marks = labels.as_options(labels.of_helper())
    return engine.call("run", *marks, *container, f"/bin/{program}", *arguments, timeout=600, lengthy=True)


def must_be_allowed(engine: Engine, request: Request) -> None:
    """Refuse a request for GPUs that the site's plugin denies as it was written. The fence would hide it from there."""
    if not (request.asked and engine.api and daemon.authorization_plugins(engine)):
        return
    gpus = {"Count": request.count or -1, "Capabilities": [["gpu"]]}
    as_written = {
        "Binds": [f"{path}:{path}" for path in set(request.binds) if path.startswith("/dev/")],
        "Devices": [{"PathOnHost": path, "PathInContainer": path} for path in request.devices],
        "DeviceCgroupRules": request.rules,
        "DeviceRequests": [gpus] if request.asked.startswith("--gpus") else [],
    }
    if words := denial(engine, as_written):
        raise Refusal(words)


def denial(engine: Engine, host_config: Mapping[str, object]) -> str:
    """Return the engine's words if the site's plugin denies such a container. It is never started.

    The plugin is asked before the image is looked up, so that need not exist. A site may deny making it.
    """
    if not (api := engine.api):
        return ""
    request = {"Image": IMAGE, "Cmd": ["/bin/true"], "Labels": labels.of_helper(), "HostConfig": host_config}
    answer = api.ask("POST", "/containers/create", request)
    if answer.is_ok:
        engine.remove([answer.json()["Id"]])
    return (answer.message or "the engine denies this container.") if answer.status == 403 else ""


def binding(source: str) -> dict[str, object]:
    """Return the HostConfig of a container that binds this path."""
    return {"Mounts": [{"Type": "bind", "Source": source, "Target": TREE}]}


def run_options(engine: Engine, *, network: str = "none", capabilities: Sequence[str] = ()) -> list[str]:
    """Return the options and the image for a container with the least that it needs, since a site may deny more.

    `capabilities` are kept from the engine's defaults. None is ever added.
    """
    dropped = [name for name in _DEFAULT_CAPABILITIES if name not in capabilities] if capabilities else ["ALL"]
    security = daemon.security_options(engine) if engine.kind == "docker" else ["name=selinux"]
    return [
        *("--rm", "--pull=never", "--read-only", "--security-opt=no-new-privileges", f"--network={network}"),
        *(f"--cap-drop={name}" for name in dropped),
        # Each of these features would keep the container from the socket and from the user's files.
        *(["--userns=host"] if "name=userns" in security else []),
        *(["--security-opt=label=disable"] if "name=selinux" in security else []),
        IMAGE,
    ]


def bind(source: str, target: str, *flags: str) -> str:
    """Return the option for a bind. Its value is a line of CSV."""
    fields = ('"{}"'.format(field.replace('"', '""')) for field in (f"source={source}", f"target={target}"))
    return ",".join(["--mount=type=bind", *fields, *flags])


def make_image(engine: Engine) -> None:
    """Make the image unless it is there. One job at a time does, since a second import leaves the first nameless."""
    if engine.describe("image", [IMAGE]):
        return
    with contextlib.ExitStack() as held:
        with trace.ignoring(Unreachable):  # That job may be suspended, and a spare image is better than no guard.
            wait = Wait(f"another job to make {IMAGE}", _LOCK_TIMEOUT, party="another job")
            held.enter_context(locks.acquire(f"{engine.kind} {IMAGE}", wait))
        if (
            not engine.describe("image", [IMAGE])
            and (reply := engine.call("import", "-", IMAGE, stdin=_archive())).code
        ):
            raise AicrunError(f"{engine.kind} cannot make the image {IMAGE}: {reply.complaint}")


def libraries(binaries: Iterable[str]) -> list[str]:
    """Return the paths of the shared libraries and the loader that these need."""
    listing = programs.call([programs.find("ldd", "/usr/bin:/bin") or "ldd", *binaries], env={}).out
    return sorted(set(re.findall(r"(?m)(?:^\t|=> )(/\S+)", listing)))


def _archive() -> bytes:
    """Return the image's files as a tar archive."""
    import tarfile  # Few execs make the image, and their start is timed.

    files = {f"/bin/{name}": found for name in _PROGRAMS if (found := programs.find(name, "/usr/bin:/bin"))}
    python, *modules = _python_files()
    binaries = [python, *files.values(), *(path for path in modules if path.endswith(".so"))]
    files |= {path: path for path in (python, *modules, *libraries(binaries))}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for folder in sorted({folder for name in (PYTHON, *files) for folder in Path(name).parents[:-1]}):
            archive.add(folder, recursive=False)
        for name, source in files.items():
            archive.add(source, name)
        if python != PYTHON:
            link = tarfile.TarInfo(PYTHON[1:])
            link.type, link.linkname = tarfile.SYMTYPE, python
            archive.addfile(link)
    return buffer.getvalue()


def _python_files() -> list[str]:
    """Return the host's real interpreter, which may be behind a wrapper, and then the files of the guard's modules."""
    if not os.path.exists(PYTHON):
        raise AicrunError(f"this host has no {PYTHON}.")
    code = f"""import {", ".join(MODULES + _ENCODINGS)}
print(os.path.realpath(sys.executable))
for module in list(sys.modules.values()):
    print(getattr(module, "__file__", ""), getattr(module, "__cached__", ""), sep="\\n")"""
    reply = programs.call([PYTHON, "-I", "-S", "-c", code], cwd="/")
    if reply.code:  # An image without them would stay on the node, and never work.
        raise AicrunError(f"{PYTHON} cannot load the guard's modules: {reply.complaint}")
    return list(filter(os.path.isfile, dict.fromkeys(reply.out.splitlines())))
