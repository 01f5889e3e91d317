"""Where each allocation is, noted on the machine that has asked for it, so that later commands need only its key."""

import os
import time
from pathlib import Path
from typing import Any

from aicrun import messages, settings, text, trace
from aicrun.errors import AicrunError, describe
from aicrun.records import files

KEY_VARIABLE = "AICRUN_IN"
_NOTED = ("host", "state_dir", "transport", "ssh_config", "remote_python", "remote_command", "scheduler", "controller")
_KEPT_FOR = 30 * 86400


def note(key: str, chosen: dict[str, Any]) -> None:
    mine = settings.Settings(**chosen)
    way = {"host": mine.host, **({} if mine.host else {"state_dir": str(mine.path("state_dir"))})}
    if mine.ssh_config:
        way["ssh_config"] = os.path.abspath(os.path.expanduser(mine.ssh_config))
    try:
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write(_file(key), {name: chosen[name] for name in _NOTED if name in chosen} | way)
    except OSError as error:
        messages.warn(f"cannot note where the allocation is, so steps need --host again: {describe(error)}")
    for path in (_folder() / name for name in files.names(_folder()) if name.endswith(".json")):
        with trace.ignoring(OSError):
            if time.time() - path.stat().st_mtime > _KEPT_FOR:
                path.unlink()


def chosen_for(key: str, flags: dict[str, Any]) -> dict[str, Any]:
    """As `settings.chosen`. The note gives way only to flags, and counts only for the host that it names."""
    noted: dict[str, Any] = {}
    with trace.ignoring(AicrunError, OSError):
        noted = files.read(_file(key), dict[str, Any]) or {}
    if flags.get("host") not in (None, noted.get("host")):
        noted = {}
    given = {name: value for name, value in flags.items() if value is not None}
    return settings.chosen({name: noted[name] for name in _NOTED if name in noted} | given)


def _file(key: str) -> Path:
    return _folder() / f"{text.slug(key, 200)}.json"


def _folder() -> Path:
    """A CI job's own temporary folder goes with the job."""
    if scratch := os.environ.get("RUNNER_TEMP"):
        return Path(scratch, "aicrun-allocations")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "aicrun", "allocations")
