"""Following a run or a step from the client: showing it, renewing its lease, and passing a cancel on."""

import os
import signal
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
from aicrun.runs import watch
from aicrun.runs.watch import HUNG, Failsafe, Signals, in_thread
from aicrun.settings import Settings

_CI_LEASE = 120
_DISMISS = b"-"
_POLL_EVERY = 0.25


class Outcome(NamedTuple):
    """How following a run or a step has ended. There is no verdict if it goes on without its client."""

    verdict: Verdict | None
    was_cancelled: bool = False  # from here
    saw_end: bool = False  # else the run or step may still be going on

    def exit_code(self, verdict: Verdict) -> int:
        return watch.as_shells_expect(verdict.code) if self.was_cancelled else verdict.code


def lease_of(settings: Settings) -> float:
    """Return the lease for work that starts here, or 0 for none.

    A runner on the head node itself is watched directly, but it needs one too: it may go down with the session.
    """
    if ci.on_runner():
        return _CI_LEASE if settings.lease < 0 else settings.lease
    return max(settings.lease, 0) if settings.host else 0


def keep_renewing(renew: Callable[[], None], lease: float = 0) -> None:
    """Renew a lease for the rest of this process's life. That takes a thread, since writing the log may block."""
    Clock().every(min(1, lease / 4) or 1, renew)


def follow(request: Subscription, chosen: dict[str, Any], view: viewer.Viewer, lease: float) -> Outcome:
    """Show a run or a step to its end, renew its lease, and cancel it on a signal or when the CI step ends."""
    settings, canceller = Settings(**chosen), None
    ending = watch.Watch(Clock(), Signals(), watch.death_of(ci.step_processes(), "the CI step has ended"))
    failsafe = None if settings.host else _failsafe(ending, settings)  # the agent on a head node has its own
    try:
        attachment = viewer.attach(request, chosen, failsafe.cutoff if failsafe else None)
        canceller = _Canceller(attachment, ending)
        keep_renewing(attachment.renew, lease)
        verdict = view.show(attachment, canceller.output_closed)
        return Outcome(verdict, bool(canceller.verdict), saw_end=True)
    except (AicrunError, OSError) as error:
        trace.failure(error)
        if canceller and canceller.verdict:
            messages.warn(str(error))
            return Outcome(canceller.verdict, was_cancelled=True)
        return Outcome(Verdict.of_error(error))
    finally:
        if failsafe:
            failsafe.stop()


def _failsafe(ending: watch.Watch, settings: Settings) -> Failsafe:
    def give_up(verdict: Verdict) -> NoReturn:
        in_thread(lambda: messages.error(verdict.reason, HUNG), 0.5)
        os._exit(verdict.code)

    failsafe = Failsafe(ending, settings.grace, settings.path("state_dir"), give_up=give_up, timeout=settings.timeout)
    failsafe.start()
    failsafe.stop_looking()  # the canceller checks that watch
    return failsafe


class _Canceller:
    """A thread that passes the first cancel on, and ends the client at the second.

    The main thread cannot do that: it may be stuck writing the log to a full pipe.
    """

    def __init__(self, attachment: viewer.Attached, ending: watch.Watch) -> None:
        self.verdict: Verdict | None = None
        self._attachment, self._ending = attachment, ending
        self._cancelled_at = 0.0
        in_thread(self._watch)

    def output_closed(self) -> None:
        self._cancel(Verdict.cancelled("nobody reads the output any more", signal.SIGPIPE))

    def _watch(self) -> NoReturn:
        while True:
            try:
                self._ending.pause(0.1)
            except watch.Ended as ended:
                self._ending.start_over()
                # The same cancel often comes twice at once: to the process, and to its group.
                if self.verdict and time.monotonic() - self._cancelled_at > 1:
                    messages.note("not waiting for the teardown, which goes on")
                    programs.leave(watch.as_shells_expect(self.verdict.code))
                self._cancel(ended.verdict)

    def _cancel(self, verdict: Verdict) -> None:
        if not self.verdict:
            self.verdict, self._cancelled_at = verdict, time.monotonic()
            in_thread(lambda: self._attachment.cancel(verdict))  # a file system that hangs must not block this thread


class ClientWatchdog:
    """A fork of the client of a step or an allocation, which calls `cancel` if the client ends without a word.

    Nothing on the cluster can see such a client. Since this forks, make it before any thread.
    """

    def __init__(self, cancel: Callable[[], object], chosen: dict[str, Any], lease: float = 0) -> None:
        self._cancel, self._chosen, self._lease = cancel, chosen, lease
        self._attachment: viewer.Attached | None = None
        job = lifetime.job_process()  # the fork will have other ancestors
        orders, self._orders = os.pipe()
        if os.fork() == 0:
            self._serve(orders, job)
        os.close(orders)

    def dismiss(self) -> None:
        """Have it exit without cancelling."""
        self._order(_DISMISS)

    def hold(self, key: str) -> None:
        """Have it renew this allocation's lease until the CI job ends, and cancel then."""
        self._order(key.encode())

    def _order(self, order: bytes) -> None:
        with trace.ignoring(BrokenPipeError):  # it was killed, and the lease remains
            os.write(self._orders, order)

    def _serve(self, orders: int, job: Process | None) -> NoReturn:
        try:
            trace.set_party("client_watchdog")
            os.setsid()
            os.close(self._orders)
            programs.detach_streams()
            messages.redirect(lambda level, text: None)
            tracking_id = lifetime.drop_tracking_id()
            order = os.read(orders, 4096)
            if order and order != _DISMISS:
                self._hold(order.decode(), lifetime.JobEnd(job), lifetime.Decoy(tracking_id))
            if order != _DISMISS:
                self._cancel()
        finally:
            os._exit(0)

    def _hold(self, key: str, end: lifetime.JobEnd, decoy: lifetime.Decoy) -> None:
        """Renew the lease, and return when the CI job is over. If the run is over first, this process exits."""
        in_thread(lambda: self._follow(key))
        keep_renewing(self._renew, self._lease)
        while not (end.reached() or decoy.killed()):
            time.sleep(_POLL_EVERY)

    def _renew(self) -> None:
        if self._attachment:
            self._attachment.renew()

    def _follow(self, key: str) -> NoReturn:
        """Stay attached until the run ends or is out of reach. As for any client, that keeps a session going."""
        heard = time.monotonic()
        while time.monotonic() - heard < max(self._lease, _CI_LEASE):
            with trace.ignoring(AicrunError, OSError):  # it tries again, and has nobody to tell
                self._attachment = viewer.attach(Subscription(key, renews=True), self._chosen)
                for _ in self._attachment.frames():
                    heard = time.monotonic()
                break
            time.sleep(1)
        os._exit(0)
