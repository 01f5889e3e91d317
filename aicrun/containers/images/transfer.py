"""One pull, load or conversion: whose turn it is, how far it has come, and what its failure means."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from aicrun import limits, memory, messages, programs, text
from aicrun.containers import image_lock
from aicrun.errors import AicrunError, Unreachable, UsageError
from aicrun.schedulers.base import Pause
from aicrun.waiting import Wait

_TELL_EVERY = 10
_MISSING = (
    r"(?<!executable file )not found|manifest unknown|name unknown|does not exist|access denied"
    r"|denied:|unauthorized|authentication required|reference format|no matching manifest|short-name|no image found"
)
_FULL = r"no space left|disk quota exceeded"


class DiskFull(Unreachable):
    """The one trouble with an image that is the node's."""


def turn(name: str, what: str, pause: Pause) -> AbstractContextManager[object]:
    return image_lock.take(name, Wait(f"another job to fetch {what}"), pause)


def run(argv: Sequence[str], env: Mapping[str, str], doing: str, pause: Pause, stdin: int | None = None) -> str:
    """Returns what it has printed. `stdin` is an archive, whose position shows the progress."""
    messages.note(doing)
    told = began = time.monotonic()
    with open(memory.new_file("transfer"), "ab+", buffering=0) as output:

        def said() -> str:
            return os.fsdecode(limits.read(f"/proc/self/fd/{output.fileno()}", limits.REPLY))

        def meanwhile() -> None:
            nonlocal told
            pause(0)
            if time.monotonic() - told > _TELL_EVERY:
                told = time.monotonic()
                messages.note(f"still {doing}: {_progress(said(), stdin)} after {text.duration(round(told - began))}")

        given = subprocess.DEVNULL if stdin is None else stdin
        child = programs.start(argv, env=env, stdin=given, stdout=output, stderr=output)
        _await(child, meanwhile)
        if child.returncode:
            raise _failure(doing, said(), is_archive=stdin is not None)
        return said()


def _await(child: "subprocess.Popen[bytes]", meanwhile: Callable[[], None]) -> None:
    try:
        while child.poll() is None:
            meanwhile()
            time.sleep(0.02)
    except BaseException:
        programs.end_group(child)
        raise


def _progress(said: str, archive: int | None) -> str:
    if archive is not None:
        return f"{100 * os.lseek(archive, 0, os.SEEK_CUR) // max(os.fstat(archive).st_size, 1)}% read"
    if layers := re.findall(r"(?m): (Pulling fs layer|Already exists)$", said):
        done = re.findall(r"(?m): (Pull complete|Already exists)$", said)
        return f"{len(done)} of {text.count(len(layers), 'layer')}"
    return said.strip().rpartition("\n")[2][:100] or "no answer yet"


def _failure(doing: str, said: str, *, is_archive: bool) -> AicrunError:
    last = "\n".join(said.strip().splitlines()[-2:])[-2000:]
    if re.search(_FULL, said, re.IGNORECASE):
        return DiskFull(f"{doing} failed: the disk is full.", last)
    is_engine_down = re.search(r"(?i)cannot connect to the docker|error during connect", last)
    if not is_engine_down and (is_archive or re.search(_MISSING, last, re.IGNORECASE)):
        why = "it is no archive of an image" if is_archive else "there is no such image, or it needs a login"
        return UsageError(f"{doing} failed: {why}.", last)
    return Unreachable(f"{doing} failed: the {'engine' if is_engine_down else 'registry'} cannot be reached.", last)
