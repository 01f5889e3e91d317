"""Who has the port that a command has failed to listen on."""

import re
from collections.abc import Iterator

from aicrun import trace, waiting
from aicrun.containers import labels
from aicrun.containers.engine import Container, Engine
from aicrun.containers.gate import names
from aicrun.errors import AicrunError
from aicrun.health import process_details
from aicrun.probe import Probe, user_name
from aicrun.records.identity import all_pids
from aicrun.records.verdict import Finding
from aicrun.schedulers.slurm import place

_LISTENING = "0A"
_FIRST_UNPRIVILEGED, _PATIENCE = 1024, 5
_MOST, _MOST_LOOKED_AT = 3, 20


def explain(finding: Finding) -> Finding:
    """The command has ended by now, so what still listens is somebody else's."""
    sockets = dict(_sockets())
    named = [int(number) for number in re.findall(r"(?<![\w.])[0-9]{2,5}(?![\w]|\.[0-9])", finding.evidence)]
    containers = _containers()
    published = {port: c for c in containers for _, port in names.published_ports(c)}
    taken = [port for port in named if port in sockets or f"{port}/tcp" in published]
    # Many a message does not say which port it was.
    newest_first = sorted(sockets, key=lambda port: int(sockets[port][1]), reverse=True)
    suspects = [port for port in newest_first if port >= _FIRST_UNPRIVILEGED][:_MOST_LOOKED_AT]
    pids = process_details.listening()

    def holder_of(port: int) -> str:
        container = published.get(f"{port}/tcp")
        return _described(container) if container else _process(pids.get(port), sockets[port][0], containers)

    holders = {port: holder_of(port) for port in taken[:1] or suspects}
    if taken:
        return finding._replace(blame="neighbour", summary=f"port {taken[0]} is taken by {holders[taken[0]]}.")
    likely = sorted(holders, key=lambda port: not re.search("job|container", holders[port]))[:_MOST]
    listed = "; ".join(f"{port} by {holders[port]}" for port in likely)
    return finding._replace(summary=f"{finding.summary} In use now: {listed}.") if likely else finding


def _sockets() -> Iterator[tuple[int, tuple[int, str]]]:
    """Yield each port that is listened on, with the uid and inode of its socket. psutil tells neither."""
    for table in ("tcp", "tcp6"):
        for fields in map(str.split, Probe().read_or(f"/proc/net/{table}").splitlines()[1:]):
            if fields[3] == _LISTENING:
                yield int(fields[1].rpartition(":")[2], 16), (int(fields[7]), fields[9])


def _containers() -> list[Container]:
    found: list[Container] = []
    for engine in Engine.installed():
        with trace.ignoring(AicrunError), waiting.briefly(_PATIENCE):
            found += [c for c in engine.containers() if c.state == "running" and labels.GUARD not in c.labels]
    return found


def _process(pid: int | None, uid: int, containers: list[Container]) -> str:
    if pid:
        process = process_details.describe(pid)
        return f"{process} in job {job.job}" if (job := place.from_cgroup(Probe(), pid)) else process
    # Only its owner may see which process has a socket.
    on_host = [_described(c) for c in containers if c.host_config.get("NetworkMode") == "host" and _uid_of(c) == uid]
    theirs = (pid for pid in all_pids() if process_details.of(pid).uid == uid)
    jobs = {job.job for pid in theirs if (job := place.from_cgroup(Probe(), pid))}
    guesses = [*on_host, *(f"job {job}" for job in sorted(jobs) if uid)][:_MOST]
    return f"an unknown process of {user_name(uid)}" + (f", perhaps in {' or '.join(guesses)}" if guesses else "")


def _described(container: Container) -> str:
    whose = f" from {labels.owner(container.labels)}" if labels.SCOPE in container.labels else ""
    return f"container {container.name}{whose}"


def _uid_of(container: Container) -> int | None:
    pid = (container.inspection or {})["State"].get("Pid")
    return process_details.of(pid).uid if pid else None
