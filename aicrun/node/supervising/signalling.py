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
from aicrun.records.verdict import Verdict
from aicrun.runs import signals
from aicrun.runs.backstop import Backstop
from aicrun.runs.signals import ENDING
from aicrun.runs.watch import Ended
from aicrun.schedulers.base import RUN_CANCELLED


class Signalling:
    def __init__(self, command: Supervisor, backstop: Backstop, *, stands_in: bool) -> None:
        self.command, self.watch, self.backstop, self.stands_in = command, command.watch, backstop, stands_in
        if stands_in:
            self.watch.signals.catch([RUN_CANCELLED])
            self._end_on(*ENDING, RUN_CANCELLED)

    @contextlib.contextmanager
    def while_command_runs(self) -> Iterator[None]:
        before = self.watch.ending
        if self.stands_in:
            self._end_on(RUN_CANCELLED)
            self.watch.on_signal = self._pass_on
        try:
            yield
        finally:
            self._end_on(*before)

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
        return signals.as_shells_expect(verdict.code) if is_interrupted else verdict.code

    def _end_on(self, *numbers: int) -> None:
        self.watch.ending = self.backstop.ending = numbers

    def _pass_on(self, number: int) -> None:
        if number in ENDING:
            self.watch.check()  # a cancel of the run also has the scheduler send one
            if number == signal.SIGTERM and self._has_unguarded_containers():
                raise Ended(Verdict.signalled(number), number)
        self.command.forward(number)

    def _has_unguarded_containers(self) -> bool:
        """Nobody would remove those after the scheduler's KILL. Rootless podman's die with the job."""
        with trace.ignoring(AicrunError, OSError):
            return any(not (use.guarded or use.engine.rootless) for use in EngineUse.all_of(self.command.record))
        return False
