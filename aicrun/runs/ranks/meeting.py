"""Where the ranks of one job meet: who is ready, and whose failure has ended them all."""

from pathlib import Path
from typing import NamedTuple

from aicrun import text
from aicrun.records import files
from aicrun.records.record import RANKS, Record
from aicrun.records.verdict import Verdict


class Arrived(NamedTuple):
    node: str  # the scheduler's name for it
    host: str
    port: int = 0  # rank 0 has reserved one


class Downfall(NamedTuple):
    rank: str
    verdict: Verdict


class Meeting:
    """A requeued job meets anew, under the next serial number."""

    def __init__(self, root: Record, submission: str, serial: int) -> None:
        self.place = Record(root.path / RANKS / f"{submission}.{serial}")

    @staticmethod
    def of(script: Record) -> "Meeting":
        return Meeting(script.root, script.header.parent, script.header.serial)

    def arrive(self, rank: str, arrived: Arrived) -> None:
        self.place.path.mkdir(parents=True, exist_ok=True)
        self.place.write(f"ready/{rank}", arrived)

    def ready(self) -> int:
        return len(files.names(self.place.path / "ready"))

    def finish(self, rank: str) -> None:
        self.place.write(f"passed/{rank}", {})

    def passed(self) -> int:
        return len(files.names(self.place.path / "passed"))

    def master(self) -> Arrived | None:
        return self.place.read("ready/0", Arrived)

    def declare(self, rank: str, verdict: Verdict) -> None:
        """The first stands."""
        self.place.path.mkdir(parents=True, exist_ok=True)
        self.place.write("downfall", Downfall(rank, verdict), replace=False)

    def downfall(self) -> Downfall | None:
        return self.place.salvage("downfall", Downfall)


def log_of(root: Record, submission: str, rank: str) -> Path:
    """Each rank has its own, since appends from several nodes to one NFS file lose data."""
    return root.path / RANKS / f"{submission}-{text.slug(rank)}.log"
