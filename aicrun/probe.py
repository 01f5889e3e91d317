"""Every question that GPU resolution asks of the machine.

The answers can be saved and replayed, so a mapping bug can be reproduced without the hardware.
"""

import errno
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from aicrun import fs, programs, text
from aicrun.errors import AicrunError, Unreachable

T = TypeVar("T")


class Probe:
    """The real machine, as something to ask."""

    def ask(self, question: str, answer: Callable[[], T]) -> T:
        """Return the answer to a question. Every other method goes through this, so answers must fit into JSON."""
        return answer()

    def var(self, name: str) -> str | None:
        return self.ask(f"var {name}", lambda: os.environ.get(name))

    def read(self, path: str) -> str:
        return self.ask(f"read {path}", lambda: text.decode_foreign(fs.read(path)))

    def read_or(self, path: str, default: str = "") -> str:
        """Return a file's text, or `default` if it cannot be read."""
        try:
            return self.read(path)
        except OSError:
            return default

    def names(self, folder: str) -> list[str]:
        """Return a folder's entries in order, and none if it cannot be listed."""
        try:
            return self.ask(f"list {folder}", lambda: sorted(os.listdir(folder)))
        except OSError:
            return []

    def exists(self, path: str) -> bool:
        return self.ask(f"exists {path}", lambda: os.path.exists(path))

    def resolve(self, path: str) -> str:
        return self.ask(f"resolve {path}", lambda: os.path.realpath(path))

    def access(self, device: str) -> str:
        """Return `ok`, or the name of the error that opening the device would give."""
        return self.ask(f"access {device}", lambda: _access(device))

    def find(self, program: str) -> str | None:
        return self.ask(f"find {program}", lambda: programs.find(program))

    def call(self, argv: Sequence[str], env: Mapping[str, str] | None = None, timeout: float = 60) -> programs.Reply:
        reply = self.ask(f"call {' '.join(argv)}", lambda: programs.call(argv, env=env, timeout=timeout))
        return programs.Reply(*reply)

    @property
    def host(self) -> str:
        return self.ask("host", lambda: os.uname().nodename)

    @property
    def uid(self) -> int:
        return self.ask("uid", os.getuid)

    @property
    def user(self) -> str:
        return self.ask("user", user_name)


class Recorder(Probe):
    """A probe that asks the real machine, and saves the answers."""

    def __init__(self) -> None:
        self.answers: dict[str, dict[str, Any]] = {}

    def ask(self, question: str, answer: Callable[[], T]) -> T:
        try:
            value = answer()
        except OSError as error:
            self.answers[question] = {"errno": error.errno}
            raise
        except AicrunError as error:
            self.answers[question] = {"failure": str(error)}
            raise
        self.answers[question] = {"value": value}
        return value


class Replay(Probe):
    """A probe that gives the answers that a Recorder has saved."""

    def __init__(self, answers: Mapping[str, Mapping[str, Any]]) -> None:
        self.answers = answers

    def ask(self, question: str, answer: Callable[[], T]) -> T:
        if question not in self.answers:
            raise AicrunError(f"the snapshot does not answer `{question}`.", "Take it again with this aicrun.")
        saved = self.answers[question]
        if "errno" in saved:
            raise OSError(saved["errno"], os.strerror(saved["errno"]))
        if "failure" in saved:
            raise Unreachable(saved["failure"])
        return cast(T, saved["value"])


def user_name(uid: int | None = None) -> str:
    """Return the name of a user, by default our own, or the number if it has no name."""
    import pwd

    uid = os.getuid() if uid is None else uid
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _access(device: str) -> str:
    # access() consults the device cgroup without waking the GPU; only open() says why not.
    if not os.access(device, os.R_OK | os.W_OK):
        try:
            os.close(os.open(device, os.O_RDWR))
        except OSError as error:
            return errno.errorcode.get(error.errno or 0, "EIO")
    return "ok"
