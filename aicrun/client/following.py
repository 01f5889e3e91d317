"""Seeing a run or a step through from the client's side: show it, keep its lease, and pass a cancel on."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from aicrun import messages, programs, trace
from aicrun.ci import lifetime
from aicrun.ci import runner as ci
from aicrun.client import viewer
from aicrun.clock import Clock
from aicrun.errors import AicrunError
from aicrun.head.frames import Subscription
from aicrun.records.identity import Process
from aicrun.records.verdict import Verdict
from aicrun.remote import operations
from aicrun.runs import watch
from aicrun.runs.watch import HUNG, Failsafe, Signals, in_thread
from aicrun.settings import Settings

CI_LEASE = 120


class Outcome(NamedTuple):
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


def follow(request: Subscription, chosen: dict[str, Any], view: viewer.Viewer, lease: float) -> Outcome:
    mine, attendant = Settings(**chosen), None
    ending = watch.Watch(Clock(), Signals(), watch.death_of(ci.step_processes(), "the CI step has ended"))
    failsafe = None if mine.host else _failsafe(ending, mine)  # the agent on a head node has its own
    try:
        attendant = _Monitor(viewer.attach(request, chosen, failsafe), ending, lease)
        verdict = view.show(attendant.attachment, attendant.output_closed)
        return Outcome(verdict, bool(attendant.cancelled), saw_end=True)
    except (AicrunError, OSError) as error:
        trace.failure(error)
        if attendant and attendant.cancelled:
            messages.warn(str(error))
            return Outcome(attendant.cancelled, was_cancelled=True)
        return Outcome(Verdict.of_error(error))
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


class _Monitor:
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


# MOVED:
# A fork of the client, for what must be done when the client is no longer there.
#
# Nothing on the cluster can see the client of a step or of an allocation. So the minder cancels if that is killed, and
# once `alloc` has returned it keeps the lease, until the CI job ends.


_DISMISS = b"-"
_LOOK_EVERY = 0.25


class ClientWatchdog:
    """Make it before any thread. `operation` is the one that cancels."""

    def __init__(self, chosen: dict[str, Any], operation: str, arguments: dict[str, Any], lease: float = 0) -> None:
        self.chosen, self.lease = chosen, lease
        self._cancel: Callable[[], object] = lambda: operations.call(operation, chosen, **arguments)
        self._attachment: viewer.Attached | None = None
        job = lifetime.job_process()  # the fork will have other ancestors
        words, self._words = os.pipe()
        if os.fork() == 0:
            self._stand_by(words, job)
        os.close(words)

    def dismiss(self) -> None:
        self._say(_DISMISS)

    def hold(self, key: str) -> None:
        self._say(key.encode())

    def _say(self, word: bytes) -> None:
        with trace.ignoring(OSError):
            os.write(self._words, word)

    def _stand_by(self, words: int, job: Process | None) -> NoReturn:
        try:
            trace.party = "minder"
            os.setsid()
            os.close(self._words)
            programs.detach_streams()
            messages.redirect(lambda level, text: None)
            tracking_id = lifetime.drop_tracking_id()
            word = os.read(words, 4096)
            if word and word != _DISMISS:
                self._hold(word.decode(), lifetime.JobEnd(job), lifetime.Decoy(tracking_id))
            if word != _DISMISS:
                self._cancel()
        finally:
            os._exit(0)

    def _hold(self, key: str, end: lifetime.JobEnd, decoy: lifetime.Decoy) -> None:
        """Returns when the CI job is over. If the run is over first, this process exits."""
        threading.Thread(target=self._follow, args=(key,), daemon=True).start()
        renewal, due = None, 0.0
        while not (end.reached() or decoy.killed()):
            if self._attachment and time.monotonic() > due and not (renewal and renewal.is_alive()):
                renewal, due = in_thread(self._attachment.renew), time.monotonic() + (min(1, self.lease / 4) or 1)
            time.sleep(_LOOK_EVERY)

    def _follow(self, key: str) -> NoReturn:
        """As any client does, it also sees to it that the run has a session."""
        heard = time.monotonic()
        while time.monotonic() - heard < max(self.lease, CI_LEASE):
            with trace.ignoring(AicrunError, OSError):
                self._attachment = viewer.attach(Subscription(key, renews=True), self.chosen)
                for _ in self._attachment.frames():
                    heard = time.monotonic()
                break
            time.sleep(1)
        os._exit(0)
