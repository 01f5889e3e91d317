"""A run's record: a directory of control files. docs/architecture.md is the reference."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from aicrun import trace
from aicrun.errors import BadRecord
from aicrun.records import files, fresh, sessions
from aicrun.records.identity import Job, Process, any_alive
from aicrun.records.verdict import Verdict

T = TypeVar("T")
RECORD_VARIABLE = "AICRUN_RECORD"
TOKEN_VARIABLE = "AICRUN_EXEC"


class Header(NamedTuple):
    kind: str  # exec, submit or run
    token: str
    command: tuple[str, ...]
    uid: int
    creator: Process
    stage: str = ""  # names the same work across runs, for node history
    url: str = ""
    artifacts: str = ""


class Submission(NamedTuple):
    """Written before the scheduler is called, and again once the job's id is known."""

    job: Job
    via: str  # submit, run, sbatch, srun or salloc
    submitter: Process
    rejected: bool = False
    tasks: int = 0  # of an array
    began: float = 0  # by the submitter's clock


class Progress(NamedTuple):
    """What an exec has done so far, for whoever follows it from the head node."""

    node: str = ""
    gpus: tuple[str, ...] = ()
    job: Job | None = None
    started: bool = False
    output: str = ""  # the file behind its stdout, if there is one
    output_start: int = 0
    output_end: int = 0
    errors: str = ""  # the file behind its stderr, if that is another
    errors_start: int = 0


class Closing(NamedTuple):
    left: tuple[str, ...] = ()


class Record:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._header: Header | None = None

    @staticmethod
    def inherited() -> "Record | None":
        """The record of the exec that this process descends from."""
        path = os.environ.get(RECORD_VARIABLE)
        return Record(Path(path)) if path and fresh.exists(Path(path, "run.json")) else None

    @property
    def root(self) -> "Record":
        """The execs of a run's jobs and tasks keep their records inside the run's."""
        return Record(self.path.parent.parent) if self.nested else self

    @property
    def nested(self) -> bool:
        return self.path.parent.name == "execs"

    @property
    def key(self) -> str:
        return self.root.path.name

    @property
    def header(self) -> Header:
        self._header = self._header or self.read("run", Header)
        if self._header is None:
            raise BadRecord(f"{self.path} has no run.json.")
        return self._header

    def read(self, name: str, shape: type[T]) -> T | None:
        return files.read(self.path / f"{name}.json", shape)

    def read_all(self, folder: str, shape: type[T]) -> list[T]:
        paths = (self.path / folder / name for name in files.names(self.path / folder) if name.endswith(".json"))
        return [value for path in paths if (value := files.read(path, shape)) is not None]

    def write(self, name: str, value: Any, *, replace: bool = True) -> bool:
        path = self.path / f"{name}.json"
        if "/" in name:
            path.parent.mkdir(exist_ok=True)
        return files.write(path, value, replace=replace)

    def execs(self, prefix: str = "") -> list["Record"]:
        """The run's execs: JOBTOKEN-JOBID-RANK for a job's script, PARENTTOKEN_TOKEN for one that another started."""
        folder = self.root.path / "execs"
        return [Record(folder / name) for name in files.names(folder) if name.startswith(prefix)]

    def children(self) -> list["Record"]:
        return self.execs(f"{self.header.token}_" if self.nested else "")

    def mark(self, name: str) -> None:
        self.write(f"marks/{name}", {})

    def marked(self, name: str) -> bool:
        return fresh.exists(self.path / "marks" / f"{name}.json")

    def pulse(self) -> None:
        """A sign of life for a reader on another host, who only asks whether it has changed."""
        with trace.ignoring(OSError):
            (self.path / "pulse").write_text(files.new_token())

    def last_pulse(self) -> str:
        return fresh.text(self.path / "pulse")

    def pulse_age(self) -> float:
        """By the file server's clock. The record's creation counts as a pulse."""
        status = fresh.status(self.path / "pulse") or fresh.status(self.path / "run.json")
        return fresh.server_time(self.path) - status.st_mtime if status else 0

    def submissions(self) -> list[Submission]:
        return self.read_all("jobs", Submission)

    def submission(self, token: str) -> Submission | None:
        return self.read(f"jobs/{token}", Submission)

    def note_submission(self, submission: Submission) -> None:
        self.write(f"jobs/{submission.job.token}", submission)

    def keepers(self) -> list[Process]:
        """The processes that answer for this record: an exec and its watchdog, or the latest session."""
        terms = self.terms()
        session = terms[-1].process() if terms else None
        return [session] if session else [self.header.creator, *filter(None, [self.watchdog()])]

    def term(self, number: int) -> sessions.Term:
        return sessions.Term(self.path / "sessions", number)

    def terms(self) -> list[sessions.Term]:
        return sessions.terms(self.path / "sessions")

    def is_vacant(self) -> bool:
        """It has lost its session with that one's login or host, and waits to be adopted."""
        terms = self.terms()
        return bool(terms) and terms[-1].is_vacant() and self.closing() is None

    def watchdog(self) -> Process | None:
        return self.read("warden", Process)

    def kept(self) -> bool | None:
        return False if self.is_vacant() else any_alive(self.keepers())

    def progress(self) -> Progress:
        return self.read("progress", Progress) or Progress()

    def verdict(self) -> Verdict | None:
        return self.read("verdict", Verdict)

    def closing(self) -> Closing | None:
        return self.read("closed", Closing)

    def cancel(self, verdict: Verdict) -> None:
        """Leave the sentinel. Whoever is about to start something looks for it after writing ahead."""
        self.write("cancel", verdict, replace=False)

    def cancellation(self) -> Verdict | None:
        return self.read("cancel", Verdict) or (self.root.cancellation() if self.nested else None)

    def log_event(self, **event: Any) -> None:
        with trace.ignoring(OSError), open(self.path / "events", "a") as file:
            file.write(json.dumps(event) + "\n")

    def log_message(self, level: str, text: str) -> None:
        self.log_event(level=level, text=text)
