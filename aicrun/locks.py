"""Taking turns among the processes of one host, by a lock on something that they all can open."""

import contextlib
import fcntl
import socket
import time
from collections.abc import Iterator

from aicrun import text, trace
from aicrun.waiting import Wait

_LONGEST_TURN = 60


def take(descriptor: int, wait: Wait) -> None:
    """The turn lasts until the descriptor is closed. It must not be of a file on NFS, whose locks are not trusted."""
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(0.005)
            wait.tick()


@contextlib.contextmanager
def named(name: str) -> Iterator[None]:
    """Take a turn among all users. The lock goes with its holder, and one that hangs is not waited for long."""
    deadline = time.monotonic() + _LONGEST_TURN
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < deadline:
            with trace.ignoring(OSError):
                lock.bind(f"\0aicrun-{text.long_digest(name)}")
                break
            time.sleep(0.02)
        yield
