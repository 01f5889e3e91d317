"""Start and replace guards: containers that outlive a killed job, since they belong to the daemon.

An exec's guard reads a pipe whose other end only exec holds, the lifeline, so the kernel tells it when exec is gone.

A job's guard removes what lasts from step to step. Slurm kills whatever a step has started, so nothing else of ours can
wait on a node between steps. It watches a process that lasts as long as the job if the node has one, and else asks the
controller.
"""

import contextlib
import json
import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from aicrun import installation, locks, messages, programs, trace, waiting
from aicrun.clock import Timer
from aicrun.containers import daemon, helpers, labels, removal
from aicrun.containers.context import Context, EngineUse, Unguarded, exec_lock
from aicrun.containers.engine import Engine
from aicrun.containers.gate import address
from aicrun.errors import AicrunError, Refusal, Unreachable, describe
from aicrun.probe import Probe
from aicrun.records import files
from aicrun.records.identity import Job, Process, command_line_of, this_host
from aicrun.records.record import Record
from aicrun.schedulers import detect
from aicrun.schedulers.base import Scheduler
from aicrun.schedulers.slurm import place
from aicrun.waiting import Wait

START_TIMEOUT = 60
_SLOWEST_TRY, _TRIES_BEFORE_WARNING = 5, 4
_COARSEST_STAMP = 2  # So many seconds of writes may all give a folder the same time.
_CLIENT_VARIABLES = (  # or their beginnings, for a guard that asks the scheduler
    *("PATH", "HOME", "LD_LIBRARY_PATH"),
    *("SLURM_CONF", "SLURM_JWT", "SPUR_CONF", "SPUR_CONTROLLER", "SPUR_AUTH"),
)
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_USERS = ("/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/run/nscd", "/var/lib/sss/pipes")


class Guards:
    """The guards of one exec, for whichever of its processes needs them: a shim before a create, or the watchdog."""

    def __init__(self, record: Record, context: Context) -> None:
        self.record, self.context = record, context
        self._known: dict[str, EngineUse] = {}  # With these, a guard is replaced even if the record cannot be read.
        self._failures, self._retry = 0, Timer(0)
        self._stamp, self._settled_at, self._read_at = 0, 0.0, 0.0

    def ensure(self, engine: Engine, *, networks: bool, on_unguarded: Callable[[AicrunError], None]) -> EngineUse:
        """Put the engine on file, start its guard if it needs one, and return what is on file."""
        with self._locked() as lifeline:
            known = self._on_file(engine.name)
            use = known or EngineUse(engine, label=labels.selector(self.context.labels))
            use = use._replace(networks=networks or use.networks)
            if use != known:
                self._file(use)
            try:
                if known is None:
                    with removal.reaping_meanwhile(engine, self.context.settings):
                        self._start_first(use, lifeline)
                elif _is_lost(use):
                    self._replace(use, lifeline)
            except AicrunError as error:
                on_unguarded(error)
            return self._known.get(engine.name, use)

    def replace_lost(self) -> None:
        """Start a new guard for each that is lost. The engine may be down for a while, so a failure means a retry."""
        with trace.ignoring(OSError, AicrunError):  # No engine is on file yet, or the record cannot be read.
            self._learn_of_engines()
        for name, use in list(self._known.items()):
            if _is_lost(use) and self._retry.is_due():
                try:
                    self._replace_if_lost(name)
                    self._failures = 0
                except (OSError, AicrunError) as error:
                    self._note_failure(error)

    def _learn_of_engines(self) -> None:
        """Read the engines on file if their folder has changed.

        Only this host writes there, so the folder's time is right without a call to the file server.
        """
        folder = self.record.path / "engines"
        stamp, now = folder.stat().st_mtime_ns, time.monotonic()
        if stamp != self._stamp:
            self._stamp, self._settled_at = stamp, now + _COARSEST_STAMP
        elif self._read_at > self._settled_at:
            return
        for name in (name.removesuffix(".json") for name in files.names(folder)):
            if not (name in self._known and self._known[name].guarded) and (use := self._on_file(name)):
                self._known[name] = use
        self._read_at = now

    def _replace_if_lost(self, name: str) -> None:
        with self._locked() as lifeline:
            with trace.ignoring(OSError):  # A shim may have been quicker. Without the record, go by what is known.
                self._known[name] = self._on_file(name) or self._known[name]
            if _is_lost(self._known[name]):
                self._replace(self._known[name], lifeline)

    def _note_failure(self, error: Exception) -> None:
        self._failures += 1
        self._retry.restart(min(self._failures / 2, _SLOWEST_TRY))
        if self._failures == _TRIES_BEFORE_WARNING:
            with trace.ignoring(OSError):  # The tries must go on without the record.
                self.record.write("unguarded", Unguarded(describe(error)))

    def _start_first(self, use: EngineUse, lifeline: int) -> None:
        if self.context.can_guard(use.engine):
            self._file(use._replace(guard=start(use.engine, self.context.labels, lifeline), guarded=True))

    def _replace(self, use: EngineUse, lifeline: int) -> None:
        """Start a new guard, then remove the old one, which may live on without its client and serves until then."""
        engine = use.engine
        earlier = engine.ids(f"{labels.GUARD}={self.context.labels[labels.EXEC]}")
        processes = {labels.PROCESSES: " ".join(map(str, [self.record.header.creator, *self._watchdogs()]))}
        client = start(engine, self.context.labels | processes, lifeline, suffix=f"-{os.urandom(2).hex()}")
        trace.event("replaced the guard on", engine.kind)
        with trace.ignoring(OSError):  # This process knows of it all the same.
            self._file(use._replace(guard=client))
        engine.remove(earlier)

    def _watchdogs(self) -> list[Process]:
        with trace.ignoring(OSError):  # Without the record, the labels name the first one.
            return list(filter(None, [self.record.watchdog()]))
        return labels.processes_of(self.context.labels)

    def _on_file(self, name: str) -> EngineUse | None:
        return self.record.try_read(f"engines/{name}", EngineUse)

    def _file(self, use: EngineUse) -> None:
        self._known[use.engine.name] = use
        self.record.write(f"engines/{use.engine.name}", use)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """Lock the lifeline, and yield a read end of it.

        `make -j` brings many shims at once, and only one may start a guard. They all can open the pipe, also from
        another network namespace, where a host lock would not hold.
        """
        with contextlib.ExitStack() as opened:
            try:
                lifeline, lock = (opened.enter_context(open(self.context.lifeline, "rb")) for _ in range(2))
            except OSError:
                raise Refusal("the exec that this command belongs to has ended.") from None
            locks.flock(lock.fileno(), Wait("another command to start the guard", 3 * START_TIMEOUT))
            yield lifeline.fileno()


def _is_lost(use: EngineUse) -> bool:
    """Return whether the guard's client has ended, as it does with the guard and with the daemon."""
    return use.guarded and not (use.guard and use.guard.alive())


def hand_over_to_job(record: Record, context: Context, job: Job) -> list[str]:
    """Leave a step's containers to a guard of the job, and return the names of the engines where that has worked.

    Rootless podman's containers die with the step in any case.
    """
    handed, token = [], record.header.token
    for use in EngineUse.all_of(record):
        if not use.engine.rootless and use.has_anything(label := f"{labels.EXEC}={token}"):
            try:
                if not use.guarded:
                    raise AicrunError(f"there is none for {use.engine.kind} here.")
                start_for_job(use.engine, record, context, context.labels, f"{token}-job", label)
            except AicrunError as error:
                messages.warn(f"this step's containers end with it, since no guard can keep them for the job: {error}")
                continue
            record.write(f"engines/{use.engine.name}", use._replace(guarded=False))  # The first one is not replaced.
            handed.append(use.engine.name)
    return handed


def last_exec(record: Record, context: Context) -> Record | None:
    """Return the exec on this host that the job ends with. A batch script of the user's own has none."""
    job, scope = context.allocation.job, context.labels[labels.SCOPE]
    for candidate in [record, record.root, *record.root.scripts(), *record.root.tasks()]:
        header = candidate.header
        is_whole = header.token == scope or (job and header.role == "job script" and header.job == job.id)
        if is_whole and header.creator.host == this_host() and not candidate.closing():
            return candidate
    return None


def start_for_job(
    engine: Engine, record: Record, context: Context, marks: dict[str, str], token: str, label: str
) -> None:
    """Start a guard that removes what has `label` when the job of this exec ends."""
    job, last = context.allocation.job, last_exec(record, context)
    options: list[str] = []
    orders: dict[str, object]
    if last or not job:
        orders = {"sockets": socket_of_exec((last or record).header.token)}
    elif _has_socket(lasting := place.stepd_sockets(job.id, lasting=True)):
        orders = {"sockets": lasting}
    else:
        scheduler = detect.of_job(job, context.settings)
        program, *question = scheduler.state_query(job.id)
        program, env = programs.find(program) or program, _environment(context)
        orders = {"sockets": place.stepd_sockets(job.id), "job": job.id, "ask": [program, *question], "env": env}
        groups = {*os.getgroups(), os.stat(address.path_of(engine.endpoint())).st_gid}
        options = [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in sorted(groups))]
        options += [
            helpers.bind(os.path.realpath(path), path, "readonly") for path in _client_files(scheduler, program)
        ]
    _start_lasting(engine, marks, token, label, orders, options)


def _has_socket(pattern: str) -> bool:
    return bool(re.search(f"(?m) {pattern}$", Probe().read_or("/proc/net/unix")))


def _environment(context: Context) -> dict[str, str]:
    """Return the variables for the scheduler's client in a guard."""
    env = {name: value for name, value in os.environ.items() if name.startswith(_CLIENT_VARIABLES)}
    env |= {"SQUEUE_ALL": "1", **({"SPUR_CONTROLLER_ADDR": at} if (at := context.settings.controller) else {})}
    with trace.ignoring(OSError):  # There may be none. The guard has no home directory to read it from.
        env.setdefault("SPUR_AUTH_TOKEN", Path("~/.spur/token").expanduser().read_text().strip())
    return env


def _client_files(scheduler: Scheduler, program: str) -> list[str]:
    """Return what the scheduler's client needs of the host's files, without any that another of them holds."""
    libraries = helpers.libraries([program])
    needed = [program, *libraries, *_USERS, *scheduler.client_files()]
    if scheduler.loads_plugins or not libraries:  # A plugin or a site's script may need anything.
        needed += [*_SYSTEM, *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
    found = {os.path.normpath(path) for path in needed if path[:1] == "/" and os.path.exists(path)}
    return sorted(path for path in found if not any(str(folder) in found for folder in Path(path).parents))


def start(engine: Engine, owner: dict[str, str], lifeline: int, suffix: str = "") -> Process | None:
    """Start an exec's guard, and return the attached client once it is ready. Raise if the site allows none."""
    token = owner[labels.EXEC]
    senders = [f"{process.pid}/{process.started}" for process in labels.processes_of(owner)]
    words = [labels.selector(owner), socket_of_exec(token), *senders]
    return _run(engine, owner | {labels.GUARD: token}, [f"--name={name(token)}{suffix}"], words, lifeline)


def _start_lasting(
    engine: Engine, owner: dict[str, str], token: str, label: str, orders: Mapping[str, object], options: Sequence[str]
) -> None:
    """Start a guard that outlives its client, and removes what has `label` once its orders say that the job is over."""
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb", buffering=0) as pipe:
        pipe.write(json.dumps(orders).encode() + b"\n")  # They may hold a secret, so they are no argument.
        options = [f"--name={name(token)}", *options]
        if client := _run(engine, owner | {labels.GUARD: token}, options, [label], reader):
            client.signal(signal.SIGKILL)


def _run(engine: Engine, owner: Mapping[str, str], options: list[str], words: list[str], stdin: int) -> Process | None:
    """Start a guard with these words as its arguments, and return its client once it is ready."""
    endpoint = engine.endpoint()
    if not endpoint.startswith("unix://"):
        raise AicrunError(f"the engine is at {endpoint}, not at a local socket.")
    # The host's network brings the list of its sockets, but a rootless engine cannot give that network.
    if daemon.is_rootless(engine):
        container = [helpers.bind("/proc/1/net/unix", "/host-sockets", "readonly"), *helpers.run_options(engine)]
    else:
        container = helpers.run_options(engine, network="host")
    program = installation.resource("containers/guard_program.py").decode()
    arguments = [
        *("run", "--interactive", "--sig-proxy=false", "--log-driver=none"),
        helpers.bind(endpoint.removeprefix("unix://"), "/engine.sock"),
        *labels.as_options(labels.unowned(owner)),
        *options,
        *container,
        *(helpers.PYTHON, "-I", "-S", "-c", program, *words),
    ]
    try:
        return _attach(engine, arguments, stdin)
    except Unreachable:
        raise
    except AicrunError:
        helpers.make_image(engine)  # Another job may have made it just now, so it is tried again either way.
        return _attach(engine, arguments, stdin)


def socket_of_exec(token: str) -> str:
    """Return an exec's lock as the kernel lists it among the host's sockets."""
    return f"@aicrun-{exec_lock(token)}"


def name(token: str) -> str:
    """Return the name of the guard container that has this token."""
    return f"aicrun-guard-{token}"


def is_client(process: Process) -> bool:
    """Return whether the process looks like a guard's client. That is enough to spare it without the record."""
    return any(word.startswith(f"--name={name('')}") for word in command_line_of(process.pid))


def _attach(engine: Engine, arguments: list[str], lifeline: int) -> Process | None:
    """Run the engine's client with the lifeline as its input, and return it once the guard is ready."""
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
