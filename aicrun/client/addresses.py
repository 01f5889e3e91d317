"""Where each allocation is, noted on the machine that has asked for it, so that later commands need only its key."""

import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from aicrun import messages, settings, text, trace
from aicrun.ci import runner
from aicrun.errors import AicrunError, describe
from aicrun.records import files

KEY_VARIABLE = "AICRUN_IN"
_NOTED = ("host", "state_dir", "transport", "ssh_config", "remote_python", "remote_command", "scheduler", "controller")
_KEPT_FOR = 30 * 86400


class StartedRun(NamedTuple):
    key: str
    token: str
    settings: dict[str, Any]  # enough to reach the run again


def note_allocation(key: str, chosen: dict[str, Any]) -> None:
    mine = settings.Settings(**chosen)
    way = {"host": mine.host, **({} if mine.host else {"state_dir": str(mine.path("state_dir"))})}
    if mine.ssh_config:
        way["ssh_config"] = os.path.abspath(os.path.expanduser(mine.ssh_config))
    try:
        _allocations_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write(_file(key), {name: chosen[name] for name in _NOTED if name in chosen} | way)
    except OSError as error:
        messages.warn(f"cannot note where the allocation is, so steps need --host again: {describe(error)}")
    for path in (_allocations_folder() / name for name in files.names(_allocations_folder()) if name.endswith(".json")):
        with trace.ignoring(OSError):  # an old note that stays does no harm
            if time.time() - path.stat().st_mtime > _KEPT_FOR:
                path.unlink()


def chosen_for(key: str, flags: dict[str, Any]) -> dict[str, Any]:
    """As `settings.chosen`. The note gives way only to flags, and counts only for the host that it names."""
    noted: dict[str, Any] = {}
    with trace.ignoring(AicrunError, OSError):  # flags can stand in for a damaged note
        noted = files.read(_file(key), dict[str, Any]) or {}
    if flags.get("host") not in (None, noted.get("host")):
        noted = {}
    given = {name: value for name, value in flags.items() if value is not None}
    return settings.chosen({name: noted[name] for name in _NOTED if name in noted} | given)


def _file(key: str) -> Path:
    return _allocations_folder() / f"{text.slug(key, 200)}.json"


def _allocations_folder() -> Path:
    """A CI job's own temporary folder goes with the job."""
    if scratch := os.environ.get("RUNNER_TEMP"):
        return Path(scratch, "aicrun-allocations")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "aicrun", "allocations")


def note_started(entry: StartedRun) -> None:
    if runner.on_runner() and (folder := _started_folder()):
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            files.write(folder / f"{entry.token}.json", entry)
        except OSError as error:
            messages.warn(f"cannot note this run for the post step: {describe(error)}")


def forget_started(token: str) -> None:
    if folder := _started_folder():
        (folder / f"{token}.json").unlink(missing_ok=True)


def started_runs() -> list[StartedRun]:
    folder = _started_folder()
    return [entry for name in files.names(folder) if (entry := files.read(folder / name, StartedRun))] if folder else []


def _started_folder() -> Path | None:
    scratch = os.environ.get("RUNNER_TEMP")  # private to one job at a time
    return Path(scratch, "aicrun-runs") if scratch else None
