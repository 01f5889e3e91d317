"""Starting the guard, the one watcher that outlives a job: it belongs to the Docker daemon.

Its input is a pipe whose other end only exec holds, so the kernel tells it when exec is gone.
"""

import contextlib
import functools
import json
import os
import signal
from collections.abc import Iterable, Mapping

from aicrun import installation, programs, trace, waiting
from aicrun.containers import daemon, image_lock, labels
from aicrun.containers.engine import Engine
from aicrun.errors import AicrunError, Unreachable
from aicrun.records.identity import Process, command_line_of
from aicrun.waiting import Wait

IMAGE = "localhost/aicrun-guard:1"  # empty: the host's /usr supplies the programs
START_TIMEOUT = 60
_TURN_PATIENCE = 20
_TO_ASK = ("SYS_CHROOT", "SETUID", "SETGID", "KILL")
EMPTY_TAR = bytes(10240)


def start(engine: Engine, owner: dict[str, str], lifeline: int, suffix: str = "") -> Process | None:
    """Returns the attached client once the guard is ready; raises if this site does not allow one."""
    keepers = [f"{keeper.pid}/{keeper.started}" for keeper in labels.keepers(owner)]
    # Podman's service would have to read the filter's file itself, and from a user namespace it cannot.
    container = bare_container(rootless=daemon.is_rootless(engine), connected=engine.kind == "podman")
    options = [f"--name={name(owner[labels.EXEC])}{suffix}", *container]
    words = [f"{labels.EXEC}={owner[labels.EXEC]}", *keepers]
    return _run(engine, owner | {labels.GUARD: owner[labels.EXEC]}, options, words, lifeline)


def orders_to_await(processes: Iterable[Process]) -> dict[str, object]:
    return {"processes": [[str(process.pid), str(process.started)] for process in processes]}


def start_lasting(engine: Engine, owner: dict[str, str], token: str, label: str, orders: dict[str, object]) -> None:
    """Start a guard that outlives its client, and removes what has `label` once its orders say that the job is over.

    If they tell it to ask, it runs the scheduler's client as the user, in the host's files.
    """
    asks = "ask" in orders
    rights = ["--mount=type=bind,source=/,target=/host,readonly", *(f"--cap-add={right}" for right in _TO_ASK)]
    container = bare_container(rootless=daemon.is_rootless(engine), connected=asks)
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb", buffering=0) as pipe:
        pipe.write(json.dumps(orders).encode() + b"\n")  # they may hold a secret, so they are no argument
        options = [f"--name={name(token)}", *(rights if asks else ()), *container]
        if client := _run(engine, owner | {labels.GUARD: token}, options, [label, "for-job"], reader):
            client.signal(signal.SIGKILL)


def _run(engine: Engine, owner: Mapping[str, str], options: list[str], words: list[str], stdin: int) -> Process | None:
    endpoint = engine.endpoint()
    if not endpoint.startswith("unix://"):
        raise AicrunError(f"the engine is at {endpoint}, not at a local socket.")
    python = os.path.realpath("/usr/bin/python3")
    if not python.startswith("/usr/") or not os.path.exists(python):
        raise AicrunError("this host has no Python under /usr.")
    marks = {key: value for key, value in owner.items() if key != labels.EXEC}
    program = installation.resource("containers/guards/guard_program.py").decode()
    arguments = [
        *("run", "--interactive", "--sig-proxy=false", "--log-driver=none"),
        f"--mount=type=bind,source={endpoint.removeprefix('unix://')},target=/engine.sock",
        "--mount=type=bind,source=/proc,target=/host-proc,readonly",
        *labels.as_options(marks),
        *options,
        *(python, "-I", "-S", "-c", program, *words),
    ]
    try:
        return _attach(engine, arguments, stdin)
    except AicrunError as error:
        if isinstance(error, Unreachable) or not make_image(engine):
            raise
        return _attach(engine, arguments, stdin)


def name(token: str) -> str:
    return f"aicrun-guard-{token}"


def is_client(process: Process) -> bool:
    """For sparing one, where the record cannot be asked."""
    return any(word.startswith(f"--name={name('')}") for word in command_line_of(process.pid))


def bare_container(*, rootless: bool = False, connected: bool = False) -> list[str]:
    """Options and image for a container that can run the host's programs, and no more."""
    folders = [folder for folder in ("/usr", "/lib", "/lib64") if os.path.isdir(folder)]
    network = "none" if rootless else "host"  # a rootless daemon may lack the right to enter the host's
    return [
        *("--rm", "--pull=never", "--cap-drop=ALL", "--read-only", "--userns=host"),
        # An empty network namespace costs more than the rest of the start. This filter allows only Unix sockets.
        f"--network={network}",
        *([] if connected else [f"--security-opt=seccomp={_no_network(os.getpid())}"]),
        *("--security-opt=no-new-privileges", "--security-opt=label=disable"),
        *(f"--mount=type=bind,source={os.path.realpath(folder)},target={folder},readonly" for folder in folders),
        IMAGE,
    ]


@functools.cache
def _no_network(pid: int) -> str:
    """The path holds the pid, so a fork needs its own."""
    return programs.in_memory("no_network.json", installation.resource("containers/guards/no_network.json"))


def make_image(engine: Engine) -> bool:
    """Whether the image is there now. Jobs take turns, since a second import leaves the first one's image nameless."""
    if _has_image(engine):
        return True
    with contextlib.ExitStack() as turn:
        with trace.ignoring(Unreachable):  # that job may be suspended, and a spare image is better than no guard
            wait = Wait(f"another job to make {IMAGE}", _TURN_PATIENCE, party="another job")
            turn.enter_context(image_lock.take(f"{engine.kind} {IMAGE}", wait))
        return _has_image(engine) or engine.call("import", "-", IMAGE, stdin=EMPTY_TAR).code == 0


def _has_image(engine: Engine) -> bool:
    return engine.call("image", "inspect", IMAGE).code == 0


def _attach(engine: Engine, arguments: list[str], lifeline: int) -> Process | None:
    trace.event("starting the guard on", engine.kind)
    wait = Wait(f"{engine.kind} to start the guard", START_TIMEOUT, party=engine.kind)
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as output:
        try:
            client = programs.start(
                [*engine.argv, *arguments],
                stdin=lifeline,
                stdout=writer,
                stderr=writer,
                env=engine.environment(),
                cwd="/",
            )
        finally:
            os.close(writer)
        try:
            _await_ready(output.fileno(), wait)
        except BaseException:
            programs.end_group(client)
            raise
    return Process.of(client.pid)


def _await_ready(output: int, wait: Wait) -> None:
    said = b""
    while not said.endswith(b"ready\n"):
        if waiting.ready(output, waiting.SLICE):
            if not (more := os.read(output, 4096)):
                lines = [line for line in said.decode(errors="replace").splitlines() if line and "--help" not in line]
                raise AicrunError(lines[-1] if lines else "it did not start.")
            said = said[-4096:] + more
        wait.tick()
