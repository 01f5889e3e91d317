"""What kind of daemon is behind an engine: whose it is, how it is set up, and what its containers can open."""

import os
import socket
import struct
from typing import Any, NamedTuple

from aicrun import trace
from aicrun.containers.engine import Engine
from aicrun.containers.gate import address
from aicrun.containers.request import Request
from aicrun.errors import AicrunError
from aicrun.probe import Probe
from aicrun.schedulers.slurm import place


class _Daemon(NamedTuple):
    rootless: bool = False
    moves_containers: bool = False  # systemd gives each a scope, outside the daemon's own cgroup
    guessed: bool = False


_known: dict[str, dict[str, Any]] = {}


def info(engine: Engine) -> dict[str, Any]:
    """Return what the daemon says of itself. A process asks only once."""
    if engine.name not in _known:
        _known[engine.name] = engine.info()
    return _known[engine.name]


def is_rootless(engine: Engine) -> bool:
    """Return whether the daemon runs as a user. For podman's own command line, see `Engine.rootless`."""
    return _describe(engine).rootless


def is_known(engine: Engine) -> bool:
    """Return whether `is_rootless` is more than a guess."""
    return not _describe(engine).guessed


def is_users_own(engine: Engine) -> bool:
    """Return whether this is a rootless engine of this user, which no colleague can reach."""
    with trace.ignoring(OSError):
        return engine.rootless or (is_rootless(engine) and os.stat(_socket_of(engine)).st_uid == os.getuid())
    return False


def has_our_host_name(engine: Engine) -> bool:
    """Return whether the daemon has this host's name, as a pod's sidecar has and the daemon of its node has not."""
    with trace.ignoring(AicrunError, ValueError):  # An engine that does not say may be anybody's.
        return info(engine).get("Name") == os.uname().nodename
    return False


def authorization_plugins(engine: Engine) -> list[str]:
    """Return the names of the plugins that judge each request to the daemon. Raise Unreachable if it does not say."""
    return list(info(engine)["Plugins"].get("Authorization") or ()) if engine.kind == "docker" else []


def security_options(engine: Engine) -> list[str]:
    """Return the security features of a Docker daemon, such as `name=userns`."""
    return list(info(engine).get("SecurityOptions") or ())


def has_containerd_store(engine: Engine) -> bool:
    """Return whether it has containerd's image store, where a build that takes an image's last name deletes it."""
    status = info(engine).get("DriverStatus") if engine.kind == "docker" else None
    return ["driver-type", "io.containerd.snapshotter.v1"] in (status or ())


def acts_as_root(engine: Engine) -> bool:
    """Return whether the engine is root's. Only then does it enforce limits, and may a file server squash it."""
    return not (engine.rootless or is_rootless(engine))


def request_on(engine: Engine) -> Request:
    """Return an empty request for a container of this engine."""
    request, daemon = Request(rootless=engine.rootless), _describe(engine)
    if not daemon.rootless:
        return request
    # No device rule is enforced, so a container reaches whatever the cgroup that it lands in allows.
    request.host_groups = False
    pid = None if daemon.moves_containers else pid_of(engine)
    if pid and _shares_our_cgroup(pid):
        request.rootless = True
    else:
        request.opens_any_device = True
        request.in_other_step = bool(pid and place.from_cgroup(Probe(), pid))
    return request


def pid_of(engine: Engine) -> int | None:
    """Return the daemon's pid, if this process can see it."""
    with trace.ignoring(OSError), socket.socket(socket.AF_UNIX) as link:
        link.settimeout(5)
        link.connect(_socket_of(engine))
        return peer_of(link)
    return None


def peer_of(link: socket.socket) -> int | None:
    """Return the pid at the other end of a Unix socket, or None if that is outside our PID namespace."""
    pid: int = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    return pid or None


def _describe(engine: Engine) -> _Daemon:
    if engine.kind != "docker":  # A user's podman service may run anywhere, and gives each container a scope.
        is_users_service = not engine.rootless and _belongs_to_a_user(_socket_of(engine))
        return _Daemon(rootless=is_users_service, moves_containers=is_users_service)
    # Asking costs a tenth of a second, which the usual daemon, behind a socket of root's, is spared.
    path = _socket_of(engine)
    if path and not _belongs_to_a_user(path):
        return _Daemon()
    with trace.ignoring(AicrunError, ValueError):
        return _Daemon("name=rootless" in security_options(engine), info(engine)["CgroupDriver"] == "systemd")
    # With no answer, a socket that a user owns is the best evidence there is.
    return _Daemon(rootless=bool(path), guessed=bool(path))


def _socket_of(engine: Engine) -> str:
    return address.path_of(engine.endpoint())


def _belongs_to_a_user(path: str) -> bool:
    try:
        return os.stat(path).st_uid != 0
    except OSError:
        return False


def _shares_our_cgroup(pid: int) -> bool:
    probe = Probe()
    if theirs := place.from_cgroup(probe, pid):  # Slurm limits devices by step, and has a cgroup per task below.
        return theirs == place.from_cgroup(probe)
    return probe.read_or(f"/proc/{pid}/cgroup") == probe.read_or("/proc/self/cgroup")
