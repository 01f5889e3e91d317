"""`aicrun doctor`: is this set-up fit to keep the three promises, and if not, what mends it."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from aicrun import __version__, programs
from aicrun.ci.identity import Names
from aicrun.containers import guard, labels
from aicrun.containers.engine import Engine
from aicrun.errors import AicrunError, describe
from aicrun.gpus.model import listing
from aicrun.records import files, fresh
from aicrun.records.identity import this_host
from aicrun.records.verdict import Verdict
from aicrun.runs import snapshot as snapshots
from aicrun.runs.attachment import Attachment
from aicrun.runs.plan import Plan
from aicrun.runs.preview import Preview
from aicrun.runs.request import Request
from aicrun.schedulers import detect
from aicrun.schedulers.clients import Clients
from aicrun.settings import Settings

QUEUE_PATIENCE = 60


class Check(NamedTuple):
    name: str
    result: str  # ok, warning or failed
    detail: str
    fix: str = ""


class Examination(NamedTuple):
    checks: tuple[Check, ...]
    snapshot: snapshots.Snapshot | None = None


def examine(settings: Settings, options: Sequence[str] = (), job: bool = True) -> Examination:
    """A head node also sends a small job, since only a compute node can answer for itself."""
    checks = [Check("aicrun", "ok", f"{__version__} on {this_host()}, Python {sys.version.split()[0]}")]
    checks.append(
        _attempt("state directory", _state, settings, "Set AICRUN_STATE_DIR to a directory that you can write.")
    )
    checks.append(
        _attempt(
            "scheduler", _scheduler, settings, "Check that `sinfo` works here, or set --scheduler and --controller."
        )
    )
    if any(check.result == "failed" for check in checks):
        return Examination(tuple(checks))
    scheduler = detect.detect(settings)
    if scheduler.queues and not scheduler.place().job:
        found = _through_job(settings, options) if job else Examination(())
    else:
        found = examine_node(settings)
    return found._replace(checks=(*checks, *found.checks))


def examine_node(settings: Settings) -> Examination:
    checks = [
        _attempt(
            "GPU mapping", _mapping, settings, "To report this, attach the file from `aicrun doctor --snapshot FILE`."
        )
    ]
    engines = Engine.installed()
    checks += [check for engine in engines for check in _engine(engine, settings)]
    if not engines:
        checks.append(
            Check("engine", "warning", f"{this_host()} has neither docker nor podman", "Install one to use containers.")
        )
    return Examination(tuple(checks), snapshots.take(settings))


def _attempt(name: str, look: Callable[[Settings], str], settings: Settings, fix: str) -> Check:
    try:
        return Check(name, "ok", look(settings))
    except (AicrunError, OSError) as error:
        return Check(name, "failed", describe(error), fix)


def _state(settings: Settings) -> str:
    folder = settings.path("state_dir")
    folder.mkdir(parents=True, exist_ok=True)
    fresh.server_time(folder)
    return str(folder)


def _scheduler(settings: Settings) -> str:
    scheduler = detect.detect(settings)
    if not isinstance(scheduler, Clients):
        return f"none ({scheduler.name})"
    scheduler.find(files.new_token())
    return scheduler.answer("sbatch", "--version").strip()


def _mapping(settings: Settings) -> str:
    allocation = Preview.here(settings).scene.context.allocation
    return "\n".join([f"{listing(allocation.gpus)} on {allocation.node}", *allocation.evidence])


def _engine(engine: Engine, settings: Settings) -> Iterator[Check]:
    try:
        engine.ids(labels.EXEC)
    except AicrunError as error:
        fix = "Start the daemon, and join the docker group." if engine.kind == "docker" else "See `podman info`."
        yield Check(engine.kind, "failed" if engine.kind == "docker" else "warning", str(error), fix)
        return
    yield Check(engine.kind, "ok", f"answers on {this_host()}")
    if engine.kind != "docker":
        return
    fix = "Without it, a killed job's containers stay until the next exec. The Slurm epilog closes that gap."
    token, (lifeline, held) = files.new_token(), os.pipe()
    try:
        if not settings.guard:
            raise AicrunError("turned off by the `guard` setting")
        guard.start(engine, {**labels.of_job(None), labels.EXEC: token}, lifeline)
        engine.remove([guard.name(token)])
        yield Check("guard", "ok", "starts, so containers go even after SIGKILL")
    except AicrunError as error:
        yield Check("guard", "warning", str(error), fix)
    finally:
        os.close(lifeline)
        os.close(held)


def _through_job(settings: Settings, options: Sequence[str]) -> Examination:
    for wanted in [tuple(options)] if options else [("--gpus=1",), ()]:
        token = files.new_token()
        names = Names(f"doctor-{token[:8]}", "", "aicrun doctor")
        command = tuple(programs.myself("_doctor"))
        plan = Plan("submit", token, names, command, wanted)
        limits = settings._replace(queue_timeout=settings.queue_timeout or QUEUE_PATIENCE, check="warn", gpu_wait=0)
        said = {"log": b"", "end": b""}
        for kind, data in Attachment(Request(names.key, plan), limits, local=True).frames():
            said[kind] = said.get(kind, b"") + data
        verdict = files.decode(Verdict, json.loads(said["end"])["verdict"])
        if verdict.job:  # else it was rejected, as on a cluster without GPUs
            break
    with contextlib.suppress(ValueError):
        found = files.decode(Examination, json.loads(said["log"].splitlines()[-1] if said["log"] else ""))
        shared = Check("shared state", "ok", f"job {verdict.job} on {verdict.node} read and wrote it")
        return found._replace(checks=(shared, *found.checks))
    detail = "\n".join(verdict.explain())
    if verdict.source == "timeout":
        return Examination((Check("test job", "warning", detail, "Try again when a GPU is free."),))
    if verdict.job and not verdict.gpus and verdict.command_code is None and not said.get("log"):
        fix = "Set AICRUN_STATE_DIR to a directory that all nodes mount, and install aicrun on such a one too."
        return Examination((Check("shared state", "failed", detail, fix),))
    return Examination(
        (Check("test job", "failed", detail, "Give sbatch options that work here: aicrun doctor -- -p PARTITION"),)
    )
