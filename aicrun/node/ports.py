"""--ports: find free ports, which no other job of aicrun's is given while this exec or its watchdog lives."""

import os
import re
import socket

from aicrun import trace
from aicrun.errors import Clash
from aicrun.locks import HostLock
from aicrun.probe import Probe
from aicrun.runs.environment import Changes

PREFIX = "AICRUN_PORT_"
_FIRST, _COUNT = 20000, 9000  # below torchrun's 29500, and the kernel's usual range for outgoing calls


def reserve(count: int) -> Changes:
    """Reserve that many ports, and return the variables that name them."""
    ports = _free(count)
    stale = [name for name in os.environ if re.fullmatch(f"{PREFIX}[0-9]+", name)]
    return {**dict.fromkeys(stale), **{f"{PREFIX}{at}": str(port) for at, port in enumerate(ports)}}


def reserve_one() -> int:
    return _free(1)[0]


def _free(count: int) -> list[int]:
    start = int.from_bytes(os.urandom(2), "big")
    candidates = [_FIRST + (start + step) % _COUNT for step in range(_COUNT)]
    low, high = map(int, Probe().read_or("/proc/sys/net/ipv4/ip_local_port_range").split() or (0, 0))
    candidates.sort(key=lambda port: low <= port <= high)
    free = filter(_take, candidates)
    ports = [port for _, port in zip(range(count), free, strict=False)]
    if len(ports) < count:
        raise Clash(f"only {len(ports)} of the ports from {_FIRST} to {_FIRST + _COUNT - 1} are free.")
    return ports


def _take(port: int) -> bool:
    """Lock a port's number if the port is free, and return whether it was.

    The port itself stays free for the command.
    """
    with trace.ignoring(OSError), HostLock(f"port-{port}") as lock:  # a bind fails if the port is in use
        if not lock.try_acquire():
            return False
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            with socket.socket(socket.AF_INET, kind) as trial:
                trial.bind(("", port))
        lock.detach()
        return True
    return False
