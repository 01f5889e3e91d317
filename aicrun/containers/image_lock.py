"""The lock under which one job at a time brings or makes an image. It holds among all of a node's users."""

import socket
import time

from aicrun import text, trace
from aicrun.schedulers.base import Pause
from aicrun.waiting import Wait


def take(name: str, wait: Wait, pause: Pause = time.sleep) -> socket.socket:
    """The turn lasts until the socket is closed. The lock is that socket's name, which dies with its holder."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        while not _binds(lock, f"\0aicrun-image-{text.long_digest(name)}"):
            pause(0.1)
            wait.tick()
    except BaseException:
        lock.close()
        raise
    return lock


def _binds(lock: socket.socket, address: str) -> bool:
    with trace.ignoring(OSError):
        lock.bind(address)
        return True
    return False
