"""One pull, load or conversion: whose turn it is, how far it has come, and what its failure means."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from aicrun import fs, messages, programs, text
from aicrun.containers import image_lock
from aicrun.containers.api import Denied
from aicrun.containers.engine import Engine
from aicrun.errors import AicrunError, Unreachable, UsageError
from aicrun.schedulers.base import Pause
from aicrun.waiting import Wait

_TELL_EVERY = 10
_STATUS = r"(?:HTTP|code|registry|:) "
# An engine has one status for nearly all of these, so only its words tell them apart. The first that fits counts.
_CAUSES = {
    "disk": r"no space left|disk quota exceeded",
    "site": r"authorization denied by plugin",
    "engine": r"error during connect",
    "registry": rf"{_STATUS}(429|5\d\d)\b|toomanyrequests|dial (tcp|udp)",
    "login": rf"{_STATUS}40[13]\b|(?<!permission)\sdenied\b|\sunauthorized\b|\scredentials\b|username/password",
    "name": rf"{_STATUS}404\b|(?<!executable file) not found|(manifest|name) unknown|does not exist"
    r"|reference format|no matching manifest|short-name|no image found",
}
_NOT_UNPACKED = "\nError unpacking image "  # With containerd's image store, `docker load` says so and exits 0.


class DiskFull(Unreachable):
    """The one trouble with an image that is the node's."""


class Outcome(NamedTuple):
    doing: str
    said: str
    failed: bool

    def error(self, engine: Engine | None, image: str = "") -> AicrunError:
        """Return the error that says whose fault it was. `engine` is None for apptainer, and `image` for an archive."""
        last = "\n".join(self.said.strip().splitlines()[-2:])[-2000:]
        texts = ((cause, words, self.said if cause == "disk" else last) for cause, words in _CAUSES.items())
        cause = next((cause for cause, words, said in texts if re.search(words, said, re.IGNORECASE)), None)
        failed = f"{self.doing} failed:"
        if cause == "disk":
            return DiskFull(f"{failed} the disk is full.", last)
        if cause == "site":
            return Denied(f"{failed} this site's engine does not allow it.", last, "Ask its admin.")
        if cause == "engine" or (engine and not _answers(engine)):
            return Unreachable(f"{failed} the engine cannot be reached.", last)
        if not image:
            return UsageError(f"{failed} it is no archive of an image, or a damaged one.", last)
        if cause == "login":
            return UsageError(f"{failed} it needs a login, or there is no such image.", last, _login(engine, image))
        if cause == "name":
            return UsageError(f"{failed} there is no such image.", last)
        return Unreachable(f"{failed} the registry cannot be reached.", last)


def _answers(engine: Engine) -> bool:
    try:
        return bool(engine.info())
    except Unreachable as error:
        return isinstance(error, Denied)


def _login(engine: Engine | None, image: str) -> str:
    host, slash, _ = image.partition("/")
    registry = host if slash and (host == "localhost" or re.search("[.:]", host)) else "docker.io"
    command = f"{engine.kind} login {registry}" if engine else f"apptainer registry login docker://{registry}"
    return f"Log in on {os.uname().nodename}, or on a host that shares its home folder: {command}"


def turn(name: str, what: str, pause: Pause) -> AbstractContextManager[object]:
    return image_lock.take(name, Wait(f"another job to fetch {what}"), pause)


def run(argv: Sequence[str], env: Mapping[str, str], doing: str, pause: Pause, stdin: int | None = None) -> Outcome:
    """Run a transfer to its end. `stdin` is an archive, whose position shows the progress."""
    messages.note(doing)
    told = began = time.monotonic()
    with open(fs.memory_file("transfer"), "ab+", buffering=0) as output:

        def said() -> str:
            return os.fsdecode(fs.read(f"/proc/self/fd/{output.fileno()}", fs.MAX_REPLY))

        def meanwhile() -> None:
            nonlocal told
            pause(0)
            if time.monotonic() - told > _TELL_EVERY:
                told = time.monotonic()
                messages.note(f"still {doing}: {_progress(said(), stdin)} after {text.duration(round(told - began))}")

        given = subprocess.DEVNULL if stdin is None else stdin
        child = programs.start(argv, env=env, stdin=given, stdout=output, stderr=output)
        _await(child, meanwhile)
        return Outcome(doing, said(), failed=child.returncode != 0 or _NOT_UNPACKED in said())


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
