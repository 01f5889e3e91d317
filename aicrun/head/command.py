"""What `submit` was given after `--`: a program, or a batch script."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from aicrun import fs, messages, programs, trace
from aicrun.errors import UsageError, describe
from aicrun.options import Option
from aicrun.runs import batch_script
from aicrun.schedulers import batch

TALKING = ("wait", "quiet", "parsable")  # how sbatch talks to its caller, which here is aicrun


class BatchScript(NamedTuple):
    typed: str
    path: str
    source: bytes
    header: list[str]
    directives: list[Option]

    @property
    def interpreter(self) -> list[str]:
        """Empty if the kernel can start the file itself."""
        return [] if os.access(self.path, os.X_OK) else batch_script.interpreter(os.fsdecode(self.source))

    def mentions(self, pattern: str) -> bool:
        return bool(re.search(pattern, batch.body(os.fsdecode(self.source))))


def script_named(name: str) -> BatchScript | None:
    """None for a program. A file here that has a program's name stands for it only if it has #SBATCH lines."""
    if not _looks_like_script(name):
        return None
    try:
        source = fs.read(name, fs.MAX_SCRIPT)
    except OSError as error:
        raise UsageError(f"cannot read {describe(error)}.") from None
    header, directives = batch.header(os.fsdecode(source), without=TALKING)
    if "/" not in name and not batch.header(os.fsdecode(source))[1]:
        is_script = source.startswith(b"#!") or name.endswith(".sh") or os.access(name, os.X_OK)
        if found := programs.find(name):
            if is_script and not os.access(name, os.X_OK):
                messages.warn(f"{name} means the program {found}. For the file here, write ./{name}")
            return None
        if not is_script:
            return None
    if source.partition(b"\n")[0].endswith(b"\r"):
        raise UsageError(f"{name} has DOS line breaks, which no shell accepts.", f"Convert it: dos2unix {name}")
    return BatchScript(name, str(Path(name).absolute()), source, header, directives)


def _looks_like_script(name: str) -> bool:
    with trace.ignoring(OSError, ValueError):
        if os.path.isfile(name):
            with open(name, "rb") as file:
                first = file.read(1)
            return first == b"#" or (bool(first) and name.endswith(".sh"))
    return False
