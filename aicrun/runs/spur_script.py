"""The script that SPUR is given in place of the user's.

SPUR runs a script on the job's first node if a line of it names a launcher, and else on every node. So ours ends with
the user's text, which the shell never reaches, and hides its own words.
"""

import os
import re
from collections.abc import Sequence

from aicrun import options
from aicrun.options import Option
from aicrun.schedulers.base import tag

_LAUNCHER = r"(^|[\s;&|])(/.*/)?(srun|mpirun|mpiexec)\b"
_QUOTE_OR_COMMENT = r"""('[^']*'|"(?:\\.|[^"\\])*")|['"].*|(?<![^\s;&|()])#.*"""
_SLEEP = "BASH_FUNC_sleep%%"
_SLEEP_OR_EXIT = '() { command sleep "$@" || exit; } 2>/dev/null'  # bash would write "Terminated" to the job's log


def text(token: str, header: Sequence[str], commands: str, source: str) -> bytes:
    """Return a shell script that runs the commands, and that SPUR places as it would the user's `source`."""
    undo = ["unset -f sleep"] if _is_sleep_ours(source) else []
    lines = [*header, f": {tag(token)}", *undo, commands, "exit", source]  # SPUR shows the first command as the job's
    return os.fsencode("\n".join(lines)).decode(errors="replace").encode()  # it takes only UTF-8


def escaped(word: str) -> str:
    """Return the word for $'...' or printf. It has no quote or line break, so SPUR sees no launcher in it."""
    return re.sub(rb"[^\w /.]", lambda byte: b"\\%03o" % ord(byte[0]), os.fsencode(word)).decode()


def has_launcher(source: str) -> bool:
    """Tell whether SPUR will find a launcher. It decides that by itself, but does not say on which nodes it ran."""
    lines = (re.sub(_QUOTE_OR_COMMENT, lambda found: "x" if found[1] else "", line) for line in source.split("\n"))
    return any(re.search(_LAUNCHER, line) for line in lines)


def freeing_other_nodes(source: str, given: Sequence[Option]) -> tuple[list[str], dict[str, str]]:
    """Return the options and variables that let the job end when its script does.

    SPUR 0.8 holds the other nodes with a loop of `sleep` in bash, and ends it with TERM. Under a root spurd that bash
    is PID 1 and ignores the signal, so the job fails five minutes later. With this function it ends with its sleep.
    """
    if not _is_sleep_ours(source):
        return [], {}
    export = options.last(given, "export") or "ALL"
    names = _SLEEP if export.upper() == "NONE" else f"{export},{_SLEEP}"
    return [] if export.upper() == "ALL" else [f"--export={names}"], {_SLEEP: _SLEEP_OR_EXIT}


def _is_sleep_ours(source: str) -> bool:
    return _SLEEP not in os.environ and has_launcher(source)
