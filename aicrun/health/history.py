"""What each node has done. One file per outcome, so any number of writers can share it over NFS."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from aicrun import messages, text, trace
from aicrun.errors import BadRecord
from aicrun.records import files, nfs
from aicrun.records.verdict import Finding
from aicrun.settings import Settings

KEPT_IN_VIEW = 500  # outcomes per node that anyone reads
TRIAL_STAGE = "aicrun doctor"  # it fails on purpose, which says nothing about the node


class Outcome(NamedTuple):
    node: str
    result: Literal["passed", "failed", "cleared"]  # the last by a person
    run: str = ""
    job: str = ""
    stage: str = ""
    user: str = ""
    gpus: tuple[str, ...] = ()
    finding: Finding | None = None
    time: float = 0  # by the file server's clock

    @property
    def against_node(self) -> bool:
        return self.finding is not None and self.finding.blame in ("node", "neighbour")


class Incident(NamedTuple):
    """While one stands, submit and run avoid its node."""

    node: str
    reason: str
    since: float
    until: float
    outcomes: tuple[Outcome, ...] = ()


class History:
    """The outcomes and incidents of every node, which a team may share."""

    def __init__(self, settings: Settings) -> None:
        self.path = settings.path("history_dir", "history")

    def nodes(self) -> list[str]:
        return files.names(self.path / "nodes")

    def add(self, outcome: Outcome) -> Outcome:
        folder = self._folder("nodes", _name(outcome.node))
        outcome = outcome._replace(time=nfs.server_time(folder))
        files.write(folder / f"{outcome.time:017.6f}-{files.new_token()}.json", outcome, mode=0o644)
        return outcome

    def latest(self, node: str, most: int = KEPT_IN_VIEW) -> Iterator[Outcome]:
        """Newest first. The tasks of one job count once, by their worst."""
        folder = self.path / "nodes" / _name(node)
        merged: dict[tuple[str, str], Outcome] = {}
        for name in reversed(files.names(folder)[-most:]):
            if outcome := _read(folder / name, Outcome):
                key = (outcome.user, outcome.job) if outcome.job else ("", name)
                merged[key] = max(
                    merged.get(key, outcome), outcome, key=lambda o: (o.against_node, o.result != "passed")
                )
        return iter(merged.values())

    def incidents(self) -> dict[str, Incident]:
        """Those that stand. This is all that a submission reads, however long the history is."""
        folder = self.path / "incidents"
        found = [incident for name in files.names(folder) if (incident := _read(folder / name, Incident))]
        now = self.now() if found else 0
        return {incident.node: incident for incident in found if incident.until > now}

    def open_incident(self, incident: Incident) -> bool:
        """True for exactly one of the writers that race to report it."""
        path = self._folder("incidents") / f"{_name(incident.node)}.json"
        if (old := _read(path, Incident)) and old.until <= incident.since:
            # Whoever is first to link a successor to this very incident may replace it.
            if not files.write(path.with_name(f".{path.name}.after-{old.since}"), {}, replace=False):
                return False
            return files.write(path, incident, mode=0o644)
        return files.write(path, incident, replace=False, mode=0o644)

    def clear(self, node: str) -> bool:
        was_avoided = node in self.incidents()
        self.add(Outcome(node, "cleared"))
        (self.path / "incidents" / f"{_name(node)}.json").unlink(missing_ok=True)
        return was_avoided

    def older_than(self, cutoff: float) -> Iterator[Path]:
        """The user's own outcome files."""
        for folder in (self.path / "nodes" / node for node in self.nodes()):
            for name in files.names(folder):
                with trace.ignoring(OSError, ValueError):
                    if float(name.partition("-")[0]) < cutoff and (folder / name).lstat().st_uid == os.getuid():
                        yield folder / name

    def now(self) -> float:
        return nfs.now(self.path)

    def _folder(self, *parts: str) -> Path:
        """Made as open as the history itself, so that a team which shares it can all write."""
        self.path.mkdir(parents=True, exist_ok=True)
        folder = self.path
        for part in parts:
            folder = folder / part
            with trace.ignoring(FileExistsError):
                folder.mkdir()
                folder.chmod(self.path.stat().st_mode & 0o2777)
        return folder


def _name(node: str) -> str:
    return node if re.fullmatch(r"[A-Za-z0-9][\w.-]{0,200}", node, re.ASCII) else text.slug(node)


def _read(path: Path, shape: type[files.T]) -> files.T | None:
    try:
        return files.read(path, shape)
    except BadRecord as error:
        messages.warn(f"skipped: {error}")
        return None
