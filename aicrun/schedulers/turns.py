"""Taking turns among the processes of one host, by a lock on something that they all can open."""

import fcntl
import time

from aicrun.waiting import Wait


def take(descriptor: int, wait: Wait) -> None:
    """The turn lasts until the descriptor is closed. It must not be of a file on NFS, whose locks are not trusted."""
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(0.005)
            wait.tick()
