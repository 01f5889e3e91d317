"""Find the address at which the ranks of --per-node reach the first of them, and prove it by connecting."""

import array
import contextlib
import errno
import fcntl
import ipaddress
import os
import socket
import struct
import time

from aicrun import trace, waiting
from aicrun.errors import Unreachable
from aicrun.probe import Probe
from aicrun.runs.rendezvous import Master, Route

_CONNECT_TIMEOUT = 5
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_SIOCGIFCONF, _MOST_ADDRESSES = 0x8912, 1024
_IFCONF, _IFREQ = struct.Struct("iP"), struct.Struct("16s4x4s16x")  # see netdevice(7)


class Listener:
    """Rank 0's end of the other ranks' trial connections. It leaves the port as free as it has found it."""

    def __init__(self, port: int) -> None:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self._socket = socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN)
        self._socket.setblocking(False)
        # Connections inherit this. One that is closed in order would hold the port for another minute.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    def drain(self) -> None:
        """Drop the connections that have come, to make room for more."""
        while waiting.ready(self._socket.fileno(), 0):
            self._socket.accept()[0].close()

    def close(self) -> None:
        self._socket.close()


def own_addresses(registered: str) -> tuple[str, ...]:
    """Return the addresses at which others may reach this node, beginning with the one that the scheduler has.

    Loopback counts only where the scheduler has it as a number, as for nodes that share a machine.
    """
    first = [address for address in resolve(registered) if address == registered or _reaches_out(address)]
    return tuple(dict.fromkeys([*first, *filter(_reaches_out, _interfaces())]))


def find_route(master: Master) -> Route:
    """Connect to rank 0 at the first of its addresses that answers, preferably that of its name."""
    named = resolve(master.host)
    addresses = sorted(master.addresses, key=lambda address: address not in named[:1])
    failures = []
    with contextlib.ExitStack() as stack:
        attempts = [stack.enter_context(contextlib.closing(_Attempt(address, master.port))) for address in addresses]
        for attempt in attempts:
            if not (failure := attempt.wait()):
                is_named = named[:1] == [attempt.address] and is_named_here(attempt.address)
                return Route(attempt.address, attempt.local_address, is_named)
            failures.append(f"{attempt.address}: {failure}")
    raise Unreachable(
        f"rank 0 on {master.node} cannot be reached at port {master.port}, so no command was started.",
        *(failures or ["It has no address but loopback."]),
        f"Its name {master.host} means {named[0]} here." if named else f"Its name {master.host} does not resolve here.",
        "The nodes must be able to connect to each other: check their firewalls and routes, and NodeAddr.",
    )


def is_named_here(master_address: str) -> bool:
    """Return whether this node's own name means an address that serves its peers. gloo and torchrun give them that."""
    own = resolve(os.uname().nodename)[:1]
    return bool(own) and ((_reaches_out(own[0]) and own[0] in _interfaces()) or not _reaches_out(master_address))


def interface_of(address: str) -> str | None:
    return _interfaces().get(address)


def resolve(name: str) -> list[str]:
    """Return the addresses of a name, in the order in which programs try them."""
    with trace.ignoring(OSError, UnicodeError):  # the name does not resolve
        return [str(found[4][0]) for found in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    return []


class _Attempt:
    """A connection that is being made. Several go side by side, so that silent addresses cost one timeout in all."""

    def __init__(self, address: str, port: int) -> None:
        self.address, self._end = address, time.monotonic() + _CONNECT_TIMEOUT
        self._socket: socket.socket | None = None
        try:
            self._socket = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
            self._socket.setblocking(False)
            self._code = self._socket.connect_ex((address, port))
            self.local_address: str = self._socket.getsockname()[0]
        except OSError as error:  # this node has no IPv6
            self._code = error.errno or errno.EAFNOSUPPORT

    def wait(self) -> str:
        """Wait for the outcome, and return the reason if it is a failure."""
        if self._socket and self._code == errno.EINPROGRESS:
            if not waiting.ready(self._socket.fileno(), max(self._end - time.monotonic(), 0), writing=True):
                return f"no answer in {_CONNECT_TIMEOUT}s"
            self._code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return "" if self._code in (0, errno.ECONNRESET) else os.strerror(self._code)  # a reset follows a connection

    def close(self) -> None:
        if self._socket:
            self._socket.close()


def _interfaces() -> dict[str, str]:
    """Return the name of the interface for each of this node's addresses, those of IPv4 first.

    psutil would tell, but does not load on a node of another architecture than the head's.
    """
    table = array.array("B", bytes(_MOST_ADDRESSES * _IFREQ.size))
    with socket.socket() as anything:
        start, size = table.buffer_info()
        size = _IFCONF.unpack(fcntl.ioctl(anything, _SIOCGIFCONF, _IFCONF.pack(size, start)))[0]
    found = {socket.inet_ntoa(raw): os.fsdecode(name.rstrip(b"\0")) for name, raw in _IFREQ.iter_unpack(table[:size])}
    rows = map(str.split, Probe().read_or("/proc/net/if_inet6").splitlines())
    return found | {str(ipaddress.IPv6Address(int(row[0], 16))): row[-1] for row in rows}


def _reaches_out(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_loopback or parsed.is_unspecified or (parsed.is_link_local and parsed.version == 6))
