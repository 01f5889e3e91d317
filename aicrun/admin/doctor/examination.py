"""The order of doctor's checks, on the host where it was called."""

import sys
from collections.abc import Sequence

from aicrun import __version__
from aicrun.admin.doctor import node, site, trial
from aicrun.admin.doctor.report import Check, Examination, attempt
from aicrun.records import files, nfs
from aicrun.records.identity import this_host
from aicrun.schedulers import detect
from aicrun.schedulers.clients import Clients
from aicrun.settings import Settings


def examine(settings: Settings, options: Sequence[str] = (), job: bool = True) -> Examination:
    """A head node also sends a small job, since only a compute node can answer for itself."""
    checks = [
        Check("aicrun", "ok", f"{__version__} on {this_host()}, Python {sys.version.split()[0]}"),
        attempt("state directory", lambda: _state(settings), "Set AICRUN_STATE_DIR to a directory that you can write."),
        *site.mount_options(settings),
        attempt(
            "scheduler",
            lambda: _scheduler(settings),
            "Check that `sinfo` works here, or set --scheduler and --controller.",
        ),
    ]
    if any(check.result == "failed" for check in checks):
        return Examination(tuple(checks))
    scheduler = detect.detect(settings)
    if not scheduler.place().job:
        checks += site.logouts()
    if scheduler.queues and not scheduler.place().job:
        found = trial.through_job(settings, options) if job else Examination(())
    else:
        found = node.examine(settings)
        if job and not any(check.result == "failed" for check in found.checks):
            found = found._replace(checks=(*found.checks, *trial.through_exec(settings)))
    return found._replace(checks=(*checks, *found.checks))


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
