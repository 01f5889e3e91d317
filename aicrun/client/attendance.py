"""Seeing a run or a step through from the client's side: show it, keep its lease, and pass a cancel on."""

import os
import signal
import threading
import time
from typing import Any, NamedTuple, NoReturn

from aicrun import messages, programs, trace
from aicrun.ci import runner as ci
from aicrun.client import viewer
from aicrun.clock import Clock
from aicrun.errors import AicrunError
from aicrun.head.frames import Subscription
from aicrun.records.verdict import Verdict
from aicrun.runs import watch
from aicrun.runs.watch import HUNG, Failsafe, Signals, in_thread
from aicrun.settings import Settings

CI_LEASE = 120


class Attended(NamedTuple):
    verdict: Verdict | None
    was_cancelled: bool = False  # from here
    saw_end: bool = False  # else the run or step may still be going on

    def exit_code(self, verdict: Verdict) -> int:
        return watch.as_shells_expect(verdict.code) if self.was_cancelled else verdict.code


def lease_of(mine: Settings) -> float:
    """A runner on the head node itself is watched directly, but it may go down together with the session."""
    if ci.on_runner():
        return CI_LEASE if mine.lease < 0 else mine.lease
    return max(mine.lease, 0) if mine.host else 0


def attend(request: Subscription, chosen: dict[str, Any], view: viewer.Viewer, lease: float) -> Attended:
    mine, attendant = Settings(**chosen), None
    ending = watch.Watch(Clock(), Signals(), watch.death_of(ci.step_processes(), "the CI step has ended"))
    failsafe = None if mine.host else _failsafe(ending, mine)  # the agent on a head node has its own
    try:
        attendant = _Attendant(viewer.attach(request, chosen, failsafe), ending, lease)
        verdict = view.show(attendant.attachment, attendant.output_closed)
        return Attended(verdict, bool(attendant.cancelled), saw_end=True)
    except (AicrunError, OSError) as error:
        trace.failure(error)
        if attendant and attendant.cancelled:
            messages.warn(str(error))
            return Attended(attendant.cancelled, was_cancelled=True)
        return Attended(Verdict.of_error(error))
    finally:
        if failsafe:
            failsafe.stop()


def _failsafe(ending: watch.Watch, mine: Settings) -> Failsafe:
    def give_up(verdict: Verdict) -> NoReturn:
        in_thread(lambda: messages.error(verdict.reason, HUNG), 0.5)
        os._exit(verdict.code)

    failsafe = Failsafe(ending, mine.grace, mine.path("state_dir"), give_up=give_up, timeout=mine.timeout)
    failsafe.start()
    failsafe.stop_looking()  # that watch is the attendant's to check
    return failsafe


class _Attendant:
    """Watches from a thread of its own, since the main one may be stuck writing the log to a full pipe.

    What it writes is written aside, so that no file system can make it deaf.
    """

    def __init__(self, attachment: viewer.Attached, ending: watch.Watch, lease: float) -> None:
        self.attachment, self.ending = attachment, ending
        self.interval = min(1, lease / 4) or 1
        self.cancelled: Verdict | None = None
        self._cancelled_at = 0.0
        threading.Thread(target=self._watch, daemon=True).start()

    def output_closed(self) -> None:
        self._cancel(Verdict.cancelled("nobody reads the output any more", signal.SIGPIPE))

    def _watch(self) -> None:
        renewed, renewal = time.monotonic(), None
        while True:
            try:
                self.ending.pause(0.1)
            except watch.Ended as ended:
                self.ending.start_over()
                # The same cancel often comes twice at once: to the process, and to its group.
                if self.cancelled and time.monotonic() - self._cancelled_at > 1:
                    messages.note("not waiting for the teardown, which goes on")
                    programs.leave(watch.as_shells_expect(self.cancelled.code))
                self._cancel(ended.verdict)
            if time.monotonic() - renewed >= self.interval:
                renewed = time.monotonic()
                if not (renewal and renewal.is_alive()):
                    renewal = in_thread(self.attachment.renew)

    def _cancel(self, verdict: Verdict) -> None:
        if not self.cancelled:
            self.cancelled, self._cancelled_at = verdict, time.monotonic()
            in_thread(lambda: self.attachment.cancel(verdict))
