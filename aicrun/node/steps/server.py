"""The step server. It is an allocation's command, and forks for each step, so that a step loads no code."""

import importlib
import os
import signal
from collections.abc import Callable
from typing import NoReturn

from aicrun import programs, text, trace
from aicrun.clock import Clock
from aicrun.errors import AicrunError
from aicrun.records.changes import ChangeDetector
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import steps
from aicrun.runs.steps import StepFolder, StepResult

_LOADED_LATE = ("node.masking.choice", "containers.cli.launch")  # by an exec
_KILLED = Verdict.cancelled("the step's exec was killed", signal.SIGKILL)


class Server:
    """`start` begins a step in a process of its own, and returns a function that says whether that still lives."""

    def __init__(self, host: Record, clock: Clock, start: Callable[[StepFolder], Callable[[], bool]]) -> None:
        self.host, self.clock, self.start = host, clock, start
        self.detector = ChangeDetector(host, clock)
        self._settled: set[str] = set()
        self._running: dict[StepFolder, Callable[[], bool]] = {}
        self._busy_at = clock.now()

    @property
    def idle_for(self) -> float:
        return self.clock.now() - self._busy_at

    def turn(self) -> None:
        """Trouble with the state directory may pass, and the next turn tries again."""
        with trace.ignoring(AicrunError, OSError):
            if self.detector.is_due():
                self._start_waiting()
        for step, lives in list(self._running.items()):
            self._busy_at = self.clock.now()
            with trace.ignoring(OSError):
                if not lives():
                    step.finish(StepResult(_KILLED))  # unless it has left its own
                    del self._running[step]

    def end_if_idle(self, limit: float) -> None:
        """Through the record, so that the whole run ends for this reason."""
        if limit and self.idle_for > limit:
            with trace.ignoring(OSError):
                why = f"no step has run for {text.duration(limit)}, its --idle-timeout"
                self.host.root.cancel(Verdict.timed_out(why))

    def _start_waiting(self) -> None:
        for step in steps.waiting_for(self.host, self._settled):
            self._running[step] = self.start(step)
            self._settled.add(step.path.name)


def serve(idle_timeout: str = "") -> int:
    """Without a limit it serves only the shells that are waiting now. An allocation's goes on until it is stopped."""
    from aicrun.node.steps import running

    for name in _LOADED_LATE if idle_timeout else ():
        importlib.import_module(f"aicrun.{name}")
    host = Record.inherited()
    assert host, "only an exec starts this"
    directory = os.readlink("/proc/self/cwd")
    server = Server(host, Clock(), lambda step: _fork(lambda: running.run(step, host, directory)))
    with server.detector.listening():
        while idle_timeout or server.idle_for < 1:
            server.turn()
            if idle_timeout and host.header.rank == "0":  # on SPUR each node has one, and only the first gets steps
                server.end_if_idle(float(idle_timeout))
            server.detector.rest()
    return 0


def _fork(work: Callable[[], None]) -> Callable[[], bool]:
    if (pid := os.fork()) == 0:
        _end_after(work)

    def lives() -> bool:
        try:
            return os.waitpid(pid, os.WNOHANG)[0] == 0
        except ChildProcessError:
            return False

    return lives


def _end_after(work: Callable[[], None]) -> NoReturn:
    try:
        work()
    finally:
        programs.leave(0)
