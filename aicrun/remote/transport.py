"""The one interface behind which OpenSSH and paramiko run a command on another host."""

import re
from typing import Protocol

from aicrun.errors import AicrunError, UsageError
from aicrun.remote.protocol import Lost
from aicrun.settings import Settings

KNOWN_HOSTS_VARIABLE = "AICRUN_SSH_KNOWN_HOSTS"
KEEPALIVE = 10
MAX_HOPS = 8
_FOR_GOOD = re.compile(
    r"Permission denied|Host key verification failed|Too many authentication|Bad (config|owner)|Can't open user"
)


class Channel(Protocol):
    """The input and output of a command on another host."""

    def send(self, data: bytes) -> None:
        """Raises OSError if the other side is gone or takes nothing for `ssh_timeout`."""

    def receive(self, timeout: float) -> bytes | None:
        """Empty at the end; None if nothing came in time."""

    def close(self) -> tuple[int | None, str]:
        """The command's exit code if it has one, and what it and SSH wrote to stderr."""


def split_destination(destination: str) -> tuple[str | None, str, str | None]:
    """User, host and port, written as in ProxyJump."""
    parts = re.fullmatch(r"(?:ssh://)?(?:(.*)@)?(\[.*\]|[^-:][^:]*)(?::([0-9]+))?", destination)
    if not parts:
        raise UsageError(f"{destination!r} is not [USER@]HOST.")
    return parts[1], parts[2].strip("[]"), parts[3]


def check_hops(hops: int) -> None:
    if hops > MAX_HOPS:
        raise UsageError(f"ProxyJump leads through more than {MAX_HOPS} hosts. Does it loop?")


def failure(settings: Settings, code: int | None, said: str) -> AicrunError:
    """Why a connection ended before aicrun had started there. Only Lost is worth another try."""
    if code in (126, 127) or (code not in (None, 255) and "ommand not found" in said):
        wanted = settings.remote_command or settings.remote_python
        advice = "aicrun needs Python 3.10 or later there. The setting remote_python names another interpreter."
        return AicrunError(f"{settings.host} cannot run `{wanted}`.", said, advice)
    lasting = (code is not None and 0 <= code < 128) or _FOR_GOOD.search(said)
    return (AicrunError if lasting else Lost)(f"ssh to {settings.host} failed.", said)
