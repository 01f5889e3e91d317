"""Fetching the file of `::add-matcher::FILE`, which the runner reads as soon as it sees that line."""

import os
import re
from pathlib import Path
from typing import Any

from aicrun import fs, messages, text
from aicrun.ci import github
from aicrun.errors import AicrunError, describe
from aicrun.remote import operations

_COMMAND = rb"(?m)(^[ \t]*::add-matcher::|##\[add-matcher\])([^\r\n]+)(?=\r?\n)"


def with_local_files(chosen: dict[str, Any], key: str, output: bytes) -> bytes:
    """Return the job's output, with a copy on the runner in place of each matcher's file."""
    scratch = os.environ.get("RUNNER_TEMP")
    if b"add-matcher" not in output or not (scratch and github.active()):
        return output

    def fetched(command: re.Match[bytes]) -> bytes:
        name = os.fsdecode(command[2])
        try:
            content = operations.call("read file", chosen, key=key, file=name)
            copy = Path(scratch, f"aicrun-matcher-{text.long_digest(content)}.json")
            fs.publish(copy, os.fsencode(content))
        except (AicrunError, OSError) as error:
            if not os.path.isabs(name) or os.path.exists(name):
                return command[0]  # the runner has it, or fails the step as it would without aicrun
            messages.warn(f"a problem matcher is left out, since the head node cannot read it: {describe(error)}")
            return b""
        return command[1] + os.fsencode(copy)

    return re.sub(_COMMAND, fetched, output)
