"""What the ranks of --per-node, and their session, tell each other: who is ready, and who has failed first."""

import re
from pathlib import Path
from typing import NamedTuple

from aicrun import text
from aicrun.records import files
from aicrun.records.record import RANKS, Record
from aicrun.records.verdict import Verdict

_LOST_PEER = (
    r"Connection (reset|closed) by (peer|remote)|Watchdog caught collective operation timeout|ncclRemoteError"
    r"|remote process exited|Timed out waiting \d+ms for|DistNetworkError|DistStoreError|Socket Timeout"
)
_KILLED = r"Signal \d+ \(SIG(KILL|SEGV|BUS|ILL|FPE)\)|exitcode: -(9|11|7|4|8)\b"  # in torchrun's words
_OWN_ERROR = r"(?m)^(\[rank\d+\]: )?[\w.]*(Error|Exception)\b|Memory access fault"


class Master(NamedTuple):
    """Where rank 0 listens."""

    node: str  # the scheduler's name for it
    host: str
    port: int
    addresses: tuple[str, ...] = ()


class Route(NamedTuple):
    """How a rank has connected to rank 0."""

    address: str
    local_address: str
    names_work: bool  # rank 0's name means that address, and the rank's own name means one that others can use


class FirstFailure(NamedTuple):
    """The failure that ends all ranks."""

    rank: str
    verdict: Verdict


class Rendezvous:
    """The folder in which the ranks of one job meet. A requeued job meets anew, under the next serial number."""

    def __init__(self, root: Record, submission: str, serial: int) -> None:
        self.place = Record(root.path / RANKS / f"{submission}.{serial}")

    @staticmethod
    def of(script: Record) -> "Rendezvous":
        return Rendezvous(script.root, script.header.parent, script.header.serial)

    def open(self) -> None:
        """Make the folder. On NFS, that also ends this host's belief that it is missing."""
        self.place.path.mkdir(parents=True, exist_ok=True)

    def announce(self, master: Master) -> None:
        """Note that rank 0 is ready, and listens."""
        self.place.write("master", master)

    def master(self) -> Master | None:
        return self.place.read("master", Master)

    def note_route(self, rank: str, route: Route) -> None:
        """Note that a rank is ready, and has reached rank 0. Rank 0 comes last, once its port is free again."""
        self.place.write(f"routes/{rank}", route)

    def routes(self, others: int) -> list[Route] | None:
        """Return the routes of that many ranks after rank 0, once all have one."""
        if len(files.names(self.place.path / "routes")) < others:
            return None
        found = [route for rank in range(others) if (route := self.route(str(rank + 1)))]
        return found if len(found) == others else None

    def route(self, rank: str) -> Route | None:
        return self.place.read(f"routes/{rank}", Route)

    def finish(self, rank: str) -> None:
        """Note that a rank has passed."""
        self.place.write(f"passed/{rank}", {})

    def passed(self) -> int:
        """Return how many ranks have passed."""
        return len(files.names(self.place.path / "passed"))

    def declare(self, rank: str, verdict: Verdict) -> None:
        """Note a rank's failure, unless another has been noted already."""
        self.open()
        self.place.write("downfall", FirstFailure(rank, verdict), replace=False)

    def first_failure(self) -> FirstFailure | None:
        return self.place.try_read("downfall", FirstFailure)


def log_of(root: Record, submission: str, rank: str) -> Path:
    """Return the path of a rank's log. Each has its own, since appends from several nodes to one NFS file lose data."""
    return root.path / RANKS / f"{submission}-{text.slug(rank)}.log"


def is_secondary_failure(end_of_log: str) -> bool:
    """Return whether a rank has failed only because it has lost another. Such a rank often exits first.

    A node's other workers lose their peer too, so what counts is whether anything went wrong here before that.
    """
    lost = re.search(_LOST_PEER, end_of_log)
    if lost is None or re.search(_KILLED, end_of_log):
        return False
    return not re.search(_OWN_ERROR, end_of_log[: end_of_log.rfind("\n", 0, lost.start()) + 1])
