"""What signals mean to an exec, and how it tells its caller of one.

A user's own exec takes INT, TERM and HUP for a cancel. One that stands in for a scheduler's script or task passes them
on, since they may only be an early warning. The scheduler does the killing, and a cancel comes through the record.
"""

import contextlib
import os
import signal
from collections.abc import Iterator

from aicrun import trace
from aicrun.containers.context import EngineUse
from aicrun.errors import AicrunError
from aicrun.node.supervising.supervisor import Supervisor
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import watch
from aicrun.runs.watch import ENDING, Ended, Watch
from aicrun.schedulers.base import RUN_CANCELLED


class Signalling:
    """Decides which signals end the run, and which go to the command."""

    def __init__(self, command: Supervisor, record: Record, watch: Watch, *, stands_in: bool) -> None:
        self.command, self.record, self.watch, self.stands_in = command, record, watch, stands_in
        self._ending = (*ENDING, RUN_CANCELLED) if stands_in else ENDING
        watch.signals.catch(self._ending)
        watch.route_signals(self._ending)

    @contextlib.contextmanager
    def while_command_runs(self) -> Iterator[None]:
        self.watch.route_signals((RUN_CANCELLED,) if self.stands_in else ENDING, self._pass_on)
        try:
            yield
        finally:
            self.watch.route_signals(self._ending, self._pass_on)

    @property
    def has_warned(self) -> bool:
        """Then the outcome says nothing about the node."""
        return bool(self.command.passed_on & set(ENDING))

    @property
    def fatal(self) -> int | None:
        """The signal that was passed on and has ended the command."""
        return next((n for n in ENDING if n in self.command.passed_on and self.command.status in (-n, 128 + n)), None)

    def exit_status(self, verdict: Verdict, received: int | None) -> int:
        """Negative if this process is to die of a signal, as the command has. `received` has ended the run."""
        status = self.command.status or 0
        if self.stands_in:
            return status if status < 0 and verdict.code == 128 - status else verdict.code
        if self.command.got_ctrl_c:
            os.killpg(0, signal.SIGINT)  # the terminal would have sent it to the caller's group
        is_interrupted = status == -signal.SIGINT or (received == signal.SIGINT and status <= 0)
        return watch.as_shells_expect(verdict.code) if is_interrupted else verdict.code

    def _pass_on(self, number: int) -> None:
        if number in ENDING:
            self.watch.check()  # a cancel of the run also has the scheduler send one
            if number == signal.SIGTERM and self._has_unguarded_containers():
                raise Ended(Verdict.signalled(number), number)
        self.command.forward(number)

    def _has_unguarded_containers(self) -> bool:
        """Nobody would remove those after the scheduler's KILL. Rootless podman's die with the job."""
        with trace.ignoring(AicrunError, OSError):
            return any(not (use.guarded or use.engine.rootless) for use in EngineUse.all_of(self.record))
        return False
