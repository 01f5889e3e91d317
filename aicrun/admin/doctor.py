"""`aicrun doctor`: checks of whether this set-up can keep the promises, each with what mends it.

It checks the host where it was called, then a node with GPUs. Last comes a trial run, whose command goes the whole way
that a user's would. From a head node that is a job, and the node's checks run within it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from aicrun import __version__, fs, programs, text, trace
from aicrun.admin import snapshot
from aicrun.admin.snapshot import Snapshot
from aicrun.ci.runner import Names
from aicrun.containers import context as contexts
from aicrun.containers import daemon, guard, helpers, labels, squash
from aicrun.containers.context import Context, EngineUse
from aicrun.containers.engine import Engine
from aicrun.containers.gate import address
from aicrun.errors import AicrunError, describe
from aicrun.gpus.model import listing
from aicrun.head import spawn
from aicrun.head.attach import RunAttachment
from aicrun.head.frames import Subscription
from aicrun.health.history import TRIAL_STAGE
from aicrun.node.exec import Execution
from aicrun.node.preview import Preview
from aicrun.node.roles import Work
from aicrun.probe import Probe
from aicrun.records import files, nfs
from aicrun.records.identity import this_host
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs.plan import Plan
from aicrun.runs.world import World
from aicrun.schedulers import detect
from aicrun.schedulers.clients import Clients
from aicrun.schedulers.slurm import site as slurm_site
from aicrun.settings import Settings

_BINDS = ("/", "/dev", "/proc", "/home", "/usr", "/sys")
_OPTIONS: dict[str, dict[str, object]] = {
    "--privileged": {"Privileged": True},
    "--cap-add": {"CapAdd": ["SYS_PTRACE"]},
    "--security-opt seccomp=unconfined": {"SecurityOpt": ["seccomp=unconfined"]},
    **{f"--{name.lower()}=host": {f"{name}Mode": "host"} for name in ("Pid", "Ipc", "Network", "Userns")},
}
_EXIT_CODE = 3  # of the trial's command
_CALL, _HEARD = "aicrun doctor calling", "doctor-heard"  # a line in the log, and the mark that answers it
_GOOD_DELAY, _DELAY_TIMEOUT = 5, 40
_QUEUE_TIMEOUT = 60


class Check(NamedTuple):
    """The result of one check. `fix` says what to do about a warning or failure."""

    name: str
    result: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""


class Report(NamedTuple):
    """The checks, and the snapshot of a node if one was examined."""

    checks: tuple[Check, ...]
    snapshot: Snapshot | None = None


def check_all(settings: Settings, options: Sequence[str] = (), job: bool = True) -> Report:
    """Run the checks that apply to this host. `options` are sbatch's, and `job` allows the trial run."""
    checks = [
        Check("aicrun", "ok", f"{__version__} on {this_host()}, Python {sys.version.split()[0]}"),
        _attempt(
            "state directory", lambda: _state(settings), "Set AICRUN_STATE_DIR to a directory that you can write."
        ),
        *check_mounts(settings),
        _attempt(
            "scheduler",
            lambda: _scheduler(settings),
            "Check that `sinfo` works here, or set --scheduler and --controller.",
        ),
    ]
    if any(check.result == "failed" for check in checks):
        return Report(tuple(checks))
    scheduler = detect.detect(settings)
    if not scheduler.place().job:
        checks += check_logouts()
    if scheduler.queues and not scheduler.place().job:
        found = _trial_in_job(settings, options) if job else Report(())
    else:
        found = _check_node(settings)
        if job and not any(check.result == "failed" for check in found.checks):
            found = found._replace(checks=(*found.checks, *_trial_here(settings)))
    return found._replace(checks=(*checks, *found.checks))


def _attempt(name: str, look: Callable[[], str], fix: str) -> Check:
    """Return a check that has passed with the detail that `look` returns, or failed with its error."""
    try:
        return Check(name, "ok", look())
    except (AicrunError, OSError) as error:
        return Check(name, "failed", describe(error), fix)


def _state(settings: Settings) -> str:
    folder = settings.path("state_dir")
    folder.mkdir(parents=True, exist_ok=True)
    nfs.server_time(folder)
    return str(folder)


def _scheduler(settings: Settings) -> str:
    scheduler = detect.detect(settings)
    if not isinstance(scheduler, Clients):
        return f"none ({scheduler.name})"
    scheduler.find(files.new_token())
    return scheduler.version()


def check_mounts(settings: Settings) -> Iterator[Check]:
    """Warn of mount options that get in a run's way."""
    state, trees = fs.mount_of(settings.path("state_dir")), fs.mount_of(settings.path("worktree_dir", "worktrees"))
    if "noexec" in state.options:
        detail = f"{this_host()} mounts {state.point} noexec, so shims work only on the node of their exec"
        yield Check("noexec", "warning", detail, "Set AICRUN_STATE_DIR to a shared directory that allows programs.")
    elif "noexec" in trees.options:
        detail = f"{this_host()} mounts {trees.point} noexec, so the scripts of a --repo cannot be started"
        yield Check("noexec", "warning", detail, "Set `worktree_dir` to a shared directory that allows programs.")
    if "nocto" in state.options:
        detail = f"{this_host()} mounts {state.point} nocto, so logs and cancels can be a minute late"
        yield Check("nocto", "warning", detail, "Set AICRUN_STATE_DIR to a mount without that option.")


def check_logouts() -> Iterator[Check]:
    """Say what a logout does to a run, where logind kills a user's processes then."""
    if not spawn.kills_at_logout():
        return
    said = f"logind on {this_host()} has KillUserProcesses=yes"
    if spawn.lingers() and spawn.has_own_scope():
        yield Check("logouts", "ok", f"{said}, but you linger, so a run's session outlives your login")
    else:
        yield Check(
            "logouts",
            "warning",
            f"{said}. A logout ends the command of `run`. The job of `submit` goes on, unwatched until it is adopted",
            "Run `loginctl enable-linger`, and see that `systemd-run --user --scope true` works.",
        )


def _check_node(settings: Settings) -> Report:
    """Check this host's GPUs and engines, and take its snapshot."""
    fix = "To report this, attach the file from `aicrun doctor --snapshot FILE`."
    checks = [_attempt("GPU mapping", lambda: _mapping(settings), fix)]
    engines = Engine.installed()
    checks += [check for engine in engines for check in _check_engine(engine, settings)]
    if not engines:
        checks.append(
            Check("engine", "warning", f"{this_host()} has neither docker nor podman", "Install one to use containers.")
        )
    return Report(tuple(checks), snapshot.take(settings))


def _mapping(settings: Settings) -> str:
    allocation = Preview.here(settings).owner.context.allocation
    return "\n".join([f"{listing(allocation.gpus)} on {allocation.node}", *allocation.evidence])


def _check_engine(engine: Engine, settings: Settings) -> Iterator[Check]:
    try:
        engine.ids(labels.EXEC)
    except AicrunError as error:
        fix = "Start the daemon, and join the docker group." if engine.kind == "docker" else "See `podman info`."
        yield Check(engine.kind, "failed" if engine.kind == "docker" else "warning", str(error), fix)
        return
    yield Check(engine.kind, "ok", f"answers on {this_host()}")
    if engine.kind == "docker":
        yield from _check_authorization(engine, settings)
        yield _check_guard(engine, settings)
        yield from _check_root_squash(engine, settings)
        yield from _check_limits(engine, settings)


def _check_authorization(engine: Engine, settings: Settings) -> Iterator[Check]:
    """Name the engine's authorization plugins, and what they deny. Only trying tells that."""
    try:
        if plugins := " and ".join(daemon.authorization_plugins(engine)):
            yield Check("authorization", "ok", f"the plugin {plugins} {_denials(engine, settings)}")
    except AicrunError as error:
        yield Check("authorization", "warning", f"could not be checked: {describe(error)}")


def _denials(engine: Engine, settings: Settings) -> str:
    if not engine.api:
        return "judges each request. What it denies cannot be asked through this client"
    if helpers.denial(engine, {}):
        return "denies even a plain container of aicrun's own image"
    paths = (*_BINDS, str(settings.path("worktree_dir", "worktrees")), address.path_of(engine.endpoint()))
    binds = ", ".join(path for path in paths if helpers.denial(engine, helpers.binding(path)))
    options = ", ".join(name for name, config in _OPTIONS.items() if helpers.denial(engine, config))
    return "denies " + ("; ".join(filter(None, (binds and f"binds of {binds}", options))) or "nothing that was tried")


def _check_guard(engine: Engine, settings: Settings) -> Check:
    fix = "Use submit, run or alloc. After SIGKILL, the containers of a bare exec stay until the next exec."
    token, (lifeline, held) = files.new_token(), os.pipe()
    try:
        if not settings.guard:
            raise AicrunError("turned off by the `guard` setting")
        guard.start(engine, {**labels.of_job(None), labels.EXEC: token}, lifeline)
        engine.remove([guard.name(token)])
        return Check("guard", "ok", "starts, so containers go even after SIGKILL")
    except AicrunError as error:
        return Check("guard", "warning", str(error), fix)
    finally:
        os.close(lifeline)
        os.close(held)


def _check_root_squash(engine: Engine, settings: Settings) -> Iterator[Check]:
    """Warn if containers cannot bind or write a worktree. Only trying tells how the file server treats root."""
    trees = settings.path("worktree_dir", "worktrees")
    if not (fs.mount_of(trees).may_be_remote and daemon.acts_as_root(engine)):
        return
    try:
        trees.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".doctor-", dir=trees.resolve()) as folder:
            yield from _try_writing(engine, Path(folder))
    except (AicrunError, OSError) as error:
        yield Check("root_squash", "warning", f"could not be checked: {describe(error)}")


def _try_writing(engine: Engine, folder: Path) -> Iterator[Check]:
    folder.chmod(0o777)
    reply = helpers.run(engine, str(folder), ["touch", f"{helpers.TREE}/file"])
    if (obstacle := squash.obstacle_to(folder)) and squash.was_denied(engine, str(folder), reply):
        detail = f"{engine.kind} cannot bind a worktree: root is squashed, and {obstacle} is closed to others"
        yield Check("root_squash", "warning", detail, squash.advice(obstacle))
    elif not nfs.exists(folder / "file"):
        raise AicrunError(reply.complaint)
    elif (folder / "file").stat().st_uid:
        detail = f"in {folder.parent} a container's root is nobody, who can write only where everybody can"
        yield Check("root_squash", "warning", detail, "Start containers that write there with --user $(id -u).")


def _check_limits(engine: Engine, settings: Settings) -> Iterator[Check]:
    """Say whether containers get their job's limits, where Slurm enforces any."""
    constrained = slurm_site.constrained_resources(Probe())
    if not (constrained and daemon.acts_as_root(engine)):
        return
    held = f"Slurm holds jobs to their {' and '.join(constrained)}"
    if settings.limits == "job":
        yield Check("limits", "ok", f"{held}, and aicrun their containers")
    else:
        yield Check("limits", "warning", f"{held}, but not their containers", 'Set limits = "job".')


def _trial_in_job(settings: Settings, options: Sequence[str]) -> Report:
    """Submit the trial as a job, since only a compute node can answer for itself."""
    limits = settings._replace(queue_timeout=settings.queue_timeout or _QUEUE_TIMEOUT, retries=0)
    verdict, log = _submit(_lenient(limits), tuple(options) or ("--gpus=1",))
    if not (verdict.job or options):  # it was rejected, as on a cluster without GPUs
        verdict, log = _submit(_lenient(limits), ())
    if found := _report_in(log):
        shared = Check("shared state", "ok", f"job {verdict.job} on {verdict.node} read and wrote it")
        return found._replace(checks=(shared, *found.checks, _check_verdict(verdict.code, verdict.reason)))
    detail = "\n".join(verdict.explain())
    if verdict.source == "timeout":
        return Report((Check("test job", "warning", detail, "Try again when a GPU is free."),))
    if verdict.job and not verdict.gpus and verdict.command_code is None and not log:
        fix = "Set AICRUN_STATE_DIR to a directory that all nodes mount, and install aicrun on such a one too."
        return Report((Check("shared state", "failed", detail, fix),))
    fix = "Give sbatch options that work here: aicrun doctor -- -p PARTITION"
    return Report((Check("test job", "failed", detail, fix),))


def _submit(settings: Settings, options: tuple[str, ...]) -> tuple[Verdict, bytes]:
    """Submit the trial's command, answer its call, and return its verdict and log."""
    token = files.new_token()
    names = Names(f"doctor-{token[:8]}", "", TRIAL_STAGE)
    plan = Plan("submit", token, names, tuple(programs.myself("_doctor", "job")), options)
    attachment = RunAttachment(Subscription(names.key, plan), World(settings), local=True)
    said, answered = {"log": b"", "end": b""}, False
    for kind, data in attachment.frames():
        said[kind] = said.get(kind, b"") + data
        if not answered and _CALL.encode() in said["log"]:
            attachment.record.mark(_HEARD)
            answered = True
    return files.decode(Verdict, json.loads(said["end"])["verdict"]), said["log"]


def _trial_here(settings: Settings) -> list[Check]:
    """Run the trial in this job or pod, or on this plain host. Its exec needs a process of its own."""
    told = json.dumps(files.encode(_lenient(settings).anchored())).encode()
    reply = programs.call(programs.myself("_trial"), stdin=told, timeout=300)
    found = _report_in(reply.out.encode(errors="replace")) or Report(())
    return [*found.checks, _check_verdict(reply.code, reply.err.strip())]


def serve_exec() -> int:
    """Be the exec of `_trial_here`, with the settings on stdin."""
    settings = files.decode(Settings, json.load(sys.stdin))
    gpus = 0 if detect.survey(settings)[0].uses_locks else None  # on a plain host they may all be taken
    work = Work(tuple(programs.myself("_doctor", "here")), gpus, keep_job=True, stage=TRIAL_STAGE)
    verdict = Execution(work, settings).run()
    print(*verdict.explain(), sep="\n", file=sys.stderr)
    return verdict.code


def _lenient(settings: Settings) -> Settings:
    """Return settings under which a busy GPU does not stop the trial."""
    return settings._replace(check="warn", gpu_wait=0)


def _report_in(log: bytes) -> Report | None:
    """Return the report that the trial's command has printed, if there is one."""
    for line in log.splitlines():
        with trace.ignoring(ValueError):  # the log has other lines too
            return files.decode(Report, json.loads(line))
    return None


def _check_verdict(code: int, reason: str) -> Check:
    if code == _EXIT_CODE:
        return Check("verdict", "ok", f"a command that exits {code} is reported as {code}")
    detail = f"a command that exits {_EXIT_CODE} is reported as {code}: {reason}"
    return Check("verdict", "failed", detail, "Please report this, with the output of this command.")


def serve_command(where: str) -> int:
    """Be the trial's command: act as a user's script would, print a report, and fail on purpose.

    `where` is `job` if nothing has examined this host yet, and somebody follows the log.
    """
    above = contexts.inherited()
    if above is None:
        raise AicrunError("doctor's command cannot find the exec that started it.")
    record, context = above
    found = Report(())
    if where == "job":
        first = (_check_log_delay(record.root), *check_mounts(context.settings))
        found = _check_node(context.settings)
        found = found._replace(checks=(*first, *found.checks))
    found = found._replace(checks=(*found.checks, *_check_container(record, context)))
    print(json.dumps(files.encode(found)))
    return _EXIT_CODE


def _check_log_delay(root: Record) -> Check:
    """Time a line's way to the log's reader. It is timed there and back, so that one clock is enough."""
    began = time.monotonic()
    print(_CALL, flush=True)
    while not (heard := root.marked(_HEARD)) and time.monotonic() - began < _DELAY_TIMEOUT:
        time.sleep(0.05)
    delay = time.monotonic() - began
    detail = f"a line took {'at most' if heard else 'more than'} {text.duration(delay)} to reach its reader"
    if delay < _GOOD_DELAY:
        return Check("log delay", "ok", detail)
    return Check("log delay", "warning", detail, "Set AICRUN_STATE_DIR to a file system that shows changes sooner.")


def _check_container(record: Record, context: Context) -> Iterator[Check]:
    """Start a container as a script would, so that PATH decides whether a shim sees it, and check its GPUs."""
    engine = next(iter(Engine.installed()), None)
    if engine is None:
        return
    try:
        helpers.make_image(engine)
        options = helpers.run_options(engine)
    except AicrunError as error:
        yield Check("container", "warning", f"the test container could not run: {error}")
        return
    # NVIDIA's toolkit would have to write its libraries into the container, which is read-only.
    owned = {gpu.device for gpu in context.allocation.gpus if gpu.device.startswith("/dev/dri/")}
    options = ["--device=/dev/dri", *options] if owned else options
    script = f"echo /dev/dri/renderD*; exit {_EXIT_CODE}"
    line = [os.path.basename(engine.argv[0]), "run", *options, "/bin/sh", "-c", script]
    done = subprocess.run(line, capture_output=True)
    reply = programs.Reply(done.returncode, os.fsdecode(done.stdout), os.fsdecode(done.stderr))
    seen = {word for word in reply.out.split() if "*" not in word}
    names = " ".join(sorted(map(os.path.basename, seen))) or "no GPU"
    if not record.read_all("engines", EngineUse):
        detail = f"a script's `{engine.kind} run` was not fenced by the shims: {reply.complaint}"
        yield Check("container", "failed", detail, "The state directory must keep its files, and let them run.")
    elif reply.code != _EXIT_CODE:
        yield Check("container", "warning", f"the test container could not run: {reply.complaint}")
    elif seen != owned:
        yield Check("container", "failed", f"it saw {names}, which is not what was allocated", "Please report this.")
    else:
        yield Check("container", "ok", f"a script's `{engine.kind} run` went through the shims, and saw {names}")
