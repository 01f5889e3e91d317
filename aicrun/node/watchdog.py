"""A fork of exec that tears the run down if exec is killed, and holds containers that are meant to outlive it.

It shares exec's GPU locks, so those are free only once the GPUs are. Where the whole job is
killed it dies too, and the guard takes over.
"""

import os
import signal
import time
from typing import NoReturn

from aicrun import messages, trace
from aicrun.ci import lifetime, orphans
from aicrun.ci import runner as ci
from aicrun.containers import labels
from aicrun.containers.context import EngineUse
from aicrun.errors import AicrunError
from aicrun.records.identity import Job, Process
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import processes, watch
from aicrun.runs.teardown import Teardown
from aicrun.runs.world import World
from aicrun.schedulers.slurm import place

_DISMISS, _HOLD = b"d", b"h"
_ASK_ENGINE_EVERY, _ASK_SCHEDULER_EVERY = 2, 20


def anchor(job: Job | None) -> Process | None:
    """The process whose death ends the step, CI job or login session that this exec is part of."""
    if job:
        return found[0] if (found := place.stepd()) else None
    if ci.on_runner():
        return lifetime.job_process()
    return Process.of(os.getsid(0) if os.getsid(0) != os.getpid() else os.getppid())


class Watchdog:
    """exec's handle on it. It waits for one order, and takes the end of the pipe without one for exec's death."""

    def __init__(self, record: Record, world: World, job: Job | None, until: Process | None) -> None:
        self.record, self.world, self.job, self.until = record, world, job, until
        self._end = lifetime.JobEnd(until)
        unused, self._lifeline = os.pipe()
        os.close(unused)
        self.lifeline = f"/proc/{os.getpid()}/fd/{self._lifeline}"  # a guard's input: opening it gives a read end
        orders, self._orders = os.pipe()
        if (pid := os.fork()) == 0:
            self._stand_by(orders)
        os.close(orders)
        self.process = Process.of(pid)
        record.write("warden", self.process or {})

    def dismiss(self, *, guard_too: bool) -> None:
        """A guard that is not dismissed sweeps once more when exec exits."""
        if guard_too:
            with trace.ignoring(BrokenPipeError):
                os.write(self._lifeline, _DISMISS)
        self._order(_DISMISS)
        with trace.ignoring(ChildProcessError):
            if self.process and self.process.alive():
                os.waitpid(self.process.pid, 0)

    def hold(self) -> bool:
        with trace.ignoring(OSError):
            self.record.mark("holding")
        return self._order(_HOLD)

    def _order(self, order: bytes) -> bool:
        with trace.ignoring(BrokenPipeError):
            return bool(os.write(self._orders, order))
        return False

    def _stand_by(self, orders: int) -> NoReturn:
        try:
            trace.party = "watchdog"
            signal.set_wakeup_fd(-1)
            os.setsid()
            os.close(self._orders)
            _let_go_of_streams()
            tracking_id = orphans.drop_tracking_id()
            order = os.read(orders, 1)
            if order != _DISMISS:
                messages.redirect(self.record.log_message)
                if order == _HOLD:
                    self._hold(orphans.Decoy(tracking_id))
                os.close(self._lifeline)
                Teardown(self.record, self.world).take_over(Verdict.cancelled("aicrun was killed", signal.SIGKILL))
        finally:
            os._exit(0)

    def _hold(self, decoy: orphans.Decoy) -> None:
        waiting = watch.Watch(self.world.clock, self.world.signals(), watch.on_file(self.record.sentinel))
        engine_due = scheduler_due = time.monotonic() + _ASK_ENGINE_EVERY
        with trace.ignoring(watch.Ended):
            while not self._end.reached() and not decoy.killed():
                waiting.pause(0.25)
                if time.monotonic() > engine_due:
                    engine_due = time.monotonic() + _ASK_ENGINE_EVERY
                    if not self._holds_anything():
                        return
                if self.job and not self.until and time.monotonic() > scheduler_due:
                    scheduler_due = time.monotonic() + _ASK_SCHEDULER_EVERY
                    if self.world.has_ended(self.job):
                        return

    def _holds_anything(self) -> bool:
        try:
            if any(borrower.alive() for borrower in self.record.read_all("borrowers", Process)):
                return True
            if uses := self.record.read_all("engines", EngineUse):
                return any(use.engine.ids(f"{labels.EXEC}={self.record.header.token}") for use in uses)
            return bool(processes.members(self.record))
        except (AicrunError, OSError):
            return True


def _let_go_of_streams() -> None:
    """Whoever reads exec's output must see its end when exec ends. What we opened ourselves is not inheritable."""
    os.chdir("/")
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with trace.ignoring(OSError):
            if os.get_inheritable(descriptor):
                os.dup2(null, descriptor)
