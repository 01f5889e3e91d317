"""Small scripts that start another program, and hand it their environment whole.

They are Python, since a shell drops the variables that it cannot name, such as bash's exported functions.
"""

import os
import re
import shlex
from collections.abc import Sequence

from aicrun import installation

_LONGEST_FIRST_LINE = 127  # before Linux 5.1
# Python has changed LC_CTYPE and two signals by now. The kernel still has the variables as they came.
_BECOME = """\
import _signal, posix, sys
words = sys.argv[1:]
with open("/proc/self/environ", "rb") as file:
    entries = [entry.partition(b"=") for entry in file.read().split(b"\\0")]
env = {name: value for name, _, value in entries if name}
_signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
_signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
def become(*start):
    posix.execve(start[0], [*start, *words], env)
"""


def script(argv: Sequence[str], *, comments: Sequence[str] = (), shortcut: str = "") -> bytes:
    """It runs `argv` with its own arguments added. `shortcut` is code that may `become` something else first."""
    python = installation.INTERPRETER
    first = f"#!{python} -IS"
    if len(os.fsencode(first)) > _LONGEST_FIRST_LINE or re.search(r"\s", python):
        first = "#!/bin/bash" if os.path.exists("/bin/bash") else "#!/bin/sh"
    # To a shell this line is a command, and to Python a string.
    for_shells = f"""'''exec' {shlex.quote(python)} -IS "$0" "$@"\n'''"""
    lines = [first, "# coding: latin-1", *comments, for_shells, f"{_BECOME}{shortcut}become(*{list(argv)!a})\n"]
    return os.fsencode("\n".join(lines))
