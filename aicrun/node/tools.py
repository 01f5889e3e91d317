"""Stand-ins in the job for the programs that actions have installed on the runner.

One that the job has too, at the same place, is used. A call of any other fails the step, whatever the script makes of
the exit code.
"""

import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from aicrun import fs, text
from aicrun.ci.tools import Tools, fingerprint
from aicrun.errors import REFUSED, Refusal, UsageError
from aicrun.records import nfs

CALLS_VARIABLE = "AICRUN_MISSING_CALLS"  # the file in which the stand-ins note that they were called
_PREFIX = ".aicrun-tools-"
_MISSING = """\
#!/bin/sh
echo {path} >>"${{{variable}:-/dev/null}}"
echo aicrun: {path} is installed on the runner, and not in the job >&2
exit {code}
"""
_WITH_LIBRARIES = """\
#!/bin/sh
LD_LIBRARY_PATH={libraries}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}} exec {path} "$@"
"""


def stand_ins(tools: Tools, folder: str, there: str, home: Path, is_visible: Callable[[str], bool]) -> list[str]:
    """Return what goes on PATH for one of the runner's folders, which is `there` in the job.

    Steps share the stand-ins, in a folder in `home` that is named by its content.
    """
    scripts = {}
    for name, theirs in tools.folders.get(folder, {}).items():
        path = f"{there}/{name}"
        if not (is_visible(path) and fingerprint(path) == theirs):
            scripts[name] = _MISSING.format(path=shlex.quote(f"{folder}/{name}"), variable=CALLS_VARIABLE, code=REFUSED)
        elif tools.libraries and there == folder:
            scripts[name] = _WITH_LIBRARIES.format(libraries=shlex.quote(tools.libraries), path=shlex.quote(path))
    if not scripts:
        return [there]
    made = home / f"{_PREFIX}{text.long_digest(repr(scripts))}"
    for name in scripts.keys() - set(nfs.names(made) if made.is_dir() else ()):
        fs.publish_with_folder(made / name, os.fsencode(scripts[name]), 0o755)
    if not os.access(made / min(scripts), os.X_OK):
        raise Refusal(f"{home} cannot hold programs, so the node's would take the place of those in {folder}.")
    return [str(made), there]


def restoring(path: Sequence[str]) -> str:
    """Return shell code that puts the stand-ins among these folders back on PATH, if a profile has set that anew."""
    folders = (shlex.quote(folder) for folder in reversed(path) if os.path.basename(folder).startswith(_PREFIX))
    return "".join(f"case :$PATH: in *:{folder}:*) ;; *) PATH={folder}:$PATH ;; esac; " for folder in folders)


def complaint(calls: Path) -> UsageError | None:
    """Return the error for a step that has called a missing program, if it has."""
    if called := dict.fromkeys(nfs.text(calls).splitlines()):
        return UsageError(
            f"the step has called {', '.join(called)}, which an earlier step has installed on the runner only.",
            "Install it in a `run:` step, which runs in the job, or remove the set-up action to use the node's.",
            "It also works if the nodes have the same files at that path, as with a shared RUNNER_TOOL_CACHE.",
        )
    return None
