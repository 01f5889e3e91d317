"""Doctor's checks of a host that has the GPUs."""

import os
from collections.abc import Iterator

from aicrun.admin import snapshot
from aicrun.admin.doctor import site
from aicrun.admin.doctor.report import Check, Examination, attempt
from aicrun.containers import daemon, guard, labels
from aicrun.containers.engine import Engine
from aicrun.errors import AicrunError
from aicrun.gpus.model import listing
from aicrun.node.preview import Preview
from aicrun.probe import Probe
from aicrun.records import files
from aicrun.records.identity import this_host
from aicrun.schedulers.slurm import site as slurm_site
from aicrun.settings import Settings


def examine(settings: Settings) -> Examination:
    fix = "To report this, attach the file from `aicrun doctor --snapshot FILE`."
    checks = [attempt("GPU mapping", lambda: _mapping(settings), fix)]
    engines = Engine.installed()
    checks += [check for engine in engines for check in _engine(engine, settings)]
    if not engines:
        checks.append(
            Check("engine", "warning", f"{this_host()} has neither docker nor podman", "Install one to use containers.")
        )
    return Examination(tuple(checks), snapshot.take(settings))


def _mapping(settings: Settings) -> str:
    allocation = Preview.here(settings).owner.context.allocation
    return "\n".join([f"{listing(allocation.gpus)} on {allocation.node}", *allocation.evidence])


def _engine(engine: Engine, settings: Settings) -> Iterator[Check]:
    try:
        engine.ids(labels.EXEC)
    except AicrunError as error:
        fix = "Start the daemon, and join the docker group." if engine.kind == "docker" else "See `podman info`."
        yield Check(engine.kind, "failed" if engine.kind == "docker" else "warning", str(error), fix)
        return
    yield Check(engine.kind, "ok", f"answers on {this_host()}")
    if engine.kind == "docker":
        yield from site.authorization(engine, settings)
        yield _guard(engine, settings)
        yield from site.root_squash(engine, settings)
        yield from _limits(engine, settings)


def _limits(engine: Engine, settings: Settings) -> Iterator[Check]:
    constrained = slurm_site.constrained_resources(Probe())
    if not (constrained and daemon.confines_devices(engine)):
        return
    held = f"Slurm holds jobs to their {' and '.join(constrained)}"
    if settings.limits == "job":
        yield Check("limits", "ok", f"{held}, and aicrun their containers")
    else:
        yield Check("limits", "warning", f"{held}, but not their containers", 'Set limits = "job".')


def _guard(engine: Engine, settings: Settings) -> Check:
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
