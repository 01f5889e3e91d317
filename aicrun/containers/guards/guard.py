"""Starting the guard, the one watcher that outlives a job: it belongs to the Docker daemon.

Its input is a pipe whose other end only exec holds, so the kernel tells it when exec is gone.
"""

import json
import os
import signal
from collections.abc import Mapping, Sequence

from aicrun import installation, programs, trace, waiting
from aicrun.containers import daemon, labels
from aicrun.containers.engine import Engine
from aicrun.containers.guards import image
from aicrun.errors import AicrunError, Unreachable
from aicrun.records.identity import Process, command_line_of
from aicrun.waiting import Wait

START_TIMEOUT = 60
EMPTY_TAR = bytes(10240)


def start(engine: Engine, owner: dict[str, str], lifeline: int, suffix: str = "") -> Process | None:
    """Start an exec's guard, and return the attached client once it is ready. Raise if the site allows none."""
    token = owner[labels.EXEC]
    keepers = [f"{keeper.pid}/{keeper.started}" for keeper in labels.keepers(owner)]
    words = [labels.selector(owner), socket_of_exec(token), *keepers]
    return _run(engine, owner | {labels.GUARD: token}, [f"--name={name(token)}{suffix}"], words, lifeline)


def socket_of_exec(token: str) -> str:
    """Return the name of the socket that an exec and its watchdog hold while they live, as the kernel lists it."""
    return f"@aicrun-exec-{token}"


def start_lasting(
    engine: Engine, owner: dict[str, str], token: str, label: str, orders: Mapping[str, object], options: Sequence[str]
) -> None:
    """Start a guard that outlives its client, and removes what has `label` once its orders say that the job is over."""
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb", buffering=0) as pipe:
        pipe.write(json.dumps(orders).encode() + b"\n")  # they may hold a secret, so they are no argument
        options = [f"--name={name(token)}", *options]
        if client := _run(engine, owner | {labels.GUARD: token}, options, [label], reader):
            client.signal(signal.SIGKILL)


def _run(engine: Engine, owner: Mapping[str, str], options: list[str], words: list[str], stdin: int) -> Process | None:
    endpoint = engine.endpoint()
    if not endpoint.startswith("unix://"):
        raise AicrunError(f"the engine is at {endpoint}, not at a local socket.")
    # The host's network brings the list of its sockets, but a rootless engine cannot give that network.
    if daemon.is_rootless(engine):
        container = [image.bind("/proc/1/net/unix", "/host-sockets", "readonly"), *image.options(engine)]
    else:
        container = image.options(engine, network="host")
    program = installation.resource("containers/guards/guard_program.py").decode()
    arguments = [
        *("run", "--interactive", "--sig-proxy=false", "--log-driver=none"),
        image.bind(endpoint.removeprefix("unix://"), "/engine.sock"),
        *labels.as_options(labels.unowned(owner)),
        *options,
        *container,
        *(image.PYTHON, "-I", "-S", "-c", program, *words),
    ]
    try:
        return _attach(engine, arguments, stdin)
    except AicrunError as error:
        if isinstance(error, Unreachable):
            raise
        image.make(engine)  # another job may have made it just now, so it is tried again either way
        return _attach(engine, arguments, stdin)


def name(token: str) -> str:
    return f"aicrun-guard-{token}"


def is_client(process: Process) -> bool:
    """For sparing one, where the record cannot be asked."""
    return any(word.startswith(f"--name={name('')}") for word in command_line_of(process.pid))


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
