"""The tasks of one step on one node have the same questions for the controller. The first asks for them all."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from aicrun import locks, text, trace
from aicrun.errors import BadRecord
from aicrun.probe import Probe
from aicrun.programs import Reply
from aicrun.records import files, identity
from aicrun.records.identity import Process
from aicrun.schedulers.slurm import place
from aicrun.waiting import Wait

T = TypeVar("T")
FOLDER = "answers"
_FOR_THE_CONTROLLER = ("call scontrol ", "pyslurm ")
_GOOD_FOR, _PATIENCE = 10, 60


class _Answer(NamedTuple):
    stepd: Process
    received: float  # since boot
    reply: Reply


def probe(state: Path) -> Probe:
    """A plain one where there is no step to share with."""
    found = place.stepd()
    return _SharingProbe(state, found[0]) if found and text.is_number(found[1].step) else Probe()


class _SharingProbe(Probe):
    """A step is known by its slurmstepd, so no answer reaches a requeued job or another node."""

    def __init__(self, state: Path, stepd: Process) -> None:
        self._stepd, self._folder = stepd, state / FOLDER / f"{text.slug(stepd.host)}.{os.getuid()}"

    def ask(self, question: str, answer: Callable[[], T]) -> T:
        if not question.startswith(_FOR_THE_CONTROLLER):
            return answer()
        path = self._folder / f"{text.long_digest(f'{self._stepd} {question}')}.json"
        asked = identity.uptime()
        with self._turn():
            known = _read(path)
            # A failure counts only for those who have waited for it.
            if known and known.received >= asked - (0 if known.reply.code else _GOOD_FOR):
                return cast(T, known.reply)
            reply = answer()
            with trace.ignoring(OSError):
                self._keep(path, _Answer(self._stepd, identity.uptime(), cast(Reply, reply)))
        return reply

    def _keep(self, path: Path, answer: _Answer) -> None:
        self._folder.parent.mkdir(exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        for earlier in (self._folder / name for name in files.names(self._folder)):
            if (old := _read(earlier)) and not old.stepd.alive():
                earlier.unlink(missing_ok=True)
        files.write(path, answer)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """They lock the slurmstepd's folder in /proc."""
        wait = Wait("another task's answer from the controller", _PATIENCE, party="scontrol")
        with contextlib.ExitStack() as opened:
            with trace.ignoring(OSError):  # then each asks for itself
                folder = os.open(f"/proc/{self._stepd.pid}", os.O_RDONLY | os.O_DIRECTORY)
                opened.callback(os.close, folder)
                locks.take(folder, wait)
            yield


def _read(path: Path) -> _Answer | None:
    with trace.ignoring(OSError, BadRecord):
        answer = files.read(path, _Answer)
        return answer if answer and path.stat().st_uid == os.getuid() else None
    return None
