"""The shims that come first on a command's PATH, so that what its scripts start passes through aicrun."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from aicrun import programs, text, trace
from aicrun.records import files, fresh

CONTAINER_PROGRAMS = ("docker", "podman", "docker-compose", "apptainer", "singularity")
SCHEDULER_PROGRAMS = ("sbatch", "srun", "salloc", "scancel")

# Every other verb costs one `sh` and no Python.
_ENGINE_VERBS = "-*|run|create|exec|compose|stop|kill|rm|remove|restart|pause|rename|start|prune"
_ENGINE_VERBS += "|kube|play|pod|clone|restore|runlabel|service|stack"
_ENGINE = f"""\
case $1 in container|network|system) verb=$2 ;; *) verb=$1 ;; esac
case $verb in {_ENGINE_VERBS}) ;; *) exec {{real}} "$@" ;; esac
"""
BASH_ENV = "bash-env"
# /etc/profile sets PATH anew for `bash -l`, which reads this file afterwards.
_LOGIN = """\
[ ! -r {earlier} ] || . {earlier}
if shopt -q login_shell; then PATH=${{BASH_SOURCE%/*}}:$PATH; fi
"""


def install(state: Path, names: Sequence[str]) -> Path:
    """Only for programs that exist, so that `command -v podman` still tells the truth."""
    aicrun = shlex.join(programs.myself())
    scripts = {"aicrun": f'#!/bin/sh\nexec {aicrun} "$@"\n'}
    scripts[BASH_ENV] = _LOGIN.format(earlier=shlex.quote(os.environ.get("BASH_ENV", "")))
    for name in names:
        if found := programs.find(name):
            real = shlex.quote(found)
            shortcut = _ENGINE.format(real=real) if name in ("docker", "podman") else ""
            scripts[name] = f'#!/bin/sh\n{shortcut}exec {aicrun} _shim {real} "$@"\n'
    everything = repr(scripts)
    folder = state / "shims" / f"{programs.SHIM_FOLDER_PREFIX}{text.digest(everything)}{text.digest(everything[::-1])}"
    if not fresh.exists(folder):
        draft = folder.with_name(f".{files.new_token()}")
        draft.mkdir(parents=True)
        for name, script in scripts.items():
            (draft / name).write_bytes(os.fsencode(script))
            (draft / name).chmod(0o755)
        try:
            draft.rename(folder)
        except OSError:  # another exec was quicker
            for name in scripts:
                (draft / name).unlink()
            with trace.ignoring(OSError):
                draft.rmdir()
            fresh.refresh(folder.parent)
    return folder
