"""The sessions of a run, one after another. Only the latest may act."""

from pathlib import Path
from typing import NamedTuple

from aicrun import trace
from aicrun.errors import Damaged
from aicrun.records import files, fresh, heartbeat
from aicrun.records.identity import Process


class Term(NamedTuple):
    """One session's time in charge."""

    folder: Path
    number: int

    def process(self) -> Process | None:
        with trace.ignoring(Damaged):
            return files.read(self._file("json"), Process)
        return Process("an unknown host", "", "", 0, 0)  # so its heartbeat decides

    def next(self) -> "Term":
        return Term(self.folder, self.number + 1)

    def claim(self, process: Process) -> bool:
        """True for exactly one of those who try, whichever hosts they are on."""
        self.folder.mkdir(exist_ok=True)
        self.beat()
        return files.write(self._file("json"), process, replace=False)

    def beat(self) -> None:
        heartbeat.beat(self._file("beat"))

    def step_down(self) -> None:
        self._file("left").touch()

    def stepped_down(self) -> bool:
        return fresh.exists(self._file("left"))

    def is_vacant(self) -> bool:
        """The session was lost with its login or its host. That says nothing against the run."""
        process = self.process()
        if process is None:
            return False
        if self.stepped_down():
            return True
        if process.alive() is None and heartbeat.has_stopped(self._file("beat")):
            return True
        return process.is_from_another_boot() and heartbeat.stopped_before_boot(self._file("beat"), self._file("json"))

    def is_superseded(self) -> bool:
        return fresh.exists(self.next()._file("json"))

    def _file(self, suffix: str) -> Path:
        return self.folder / f"{self.number}.{suffix}"


def terms(folder: Path) -> list[Term]:
    stems = (name.removesuffix(".json") for name in files.names(folder))
    return sorted(Term(folder, int(stem)) for stem in stems if stem.isdecimal())
