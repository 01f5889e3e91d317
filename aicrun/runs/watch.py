"""Noticing that a run has to end early, and making sure that it does.

`Signals` turns signals into something to wait for. A `Watch` waits for those and checks every other reason, such as a
cancel or a time limit. The `Failsafe` ends the run even if a call hangs: waiting.py has its timetable.
"""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from aicrun import messages, text, trace, waiting
from aicrun.clock import Clock, Timer
from aicrun.errors import AicrunError
from aicrun.records.changes import ChangeDetector
from aicrun.records.identity import Process
from aicrun.records.verdict import Verdict, signal_name
from aicrun.schedulers.base import RUN_CANCELLED

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
INTERRUPTED = 128 + signal.SIGINT
Condition = Callable[[], Verdict | None]  # gives the verdict once the run has to end
_Reason = tuple[float, Verdict]  # when the run is to end, by time.monotonic, and why
_CHECK_EVERY = 0.09  # a little under the usual pause, so that each of those ends with a check
_FORCE_STOP, _GIVE_UP_CALLS, _GIVE_UP = 2, 6, 7
HUNG = "A file system hangs. The clean-up goes on when it is back."
_STUCK = 2


def as_shells_expect(code: int) -> int:
    """Return the status to leave with after a SIGINT. A shell's loop stops only if its child has died of Ctrl-C."""
    if code == INTERRUPTED and os.getsid(0) != os.getpid():
        with trace.ignoring(OSError), open("/dev/tty") as terminal:  # there may be none
            if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                return -signal.SIGINT
    return code


def forward_signals(child: "subprocess.Popen[bytes]", numbers: Iterable[int]) -> None:
    """Pass these signals on to a child, for a shim that has to stay though its caller takes it for the real program."""
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: child.send_signal(number))


class Signals:
    """The signals that this process has received. Each only writes to a pipe, so no handler interrupts a teardown."""

    def __init__(self) -> None:
        self._wakeups, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._unread: list[int] = []
        self._lock = threading.Lock()
        self.catch(ENDING)

    def catch(self, numbers: Iterable[int]) -> None:
        """Catch these too, unless the caller has ignored them, as nohup does. SIGCHLD is always needed, for waiting."""
        for number in numbers:
            if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)

    def wait(self, seconds: float) -> list[int]:
        """Wait at most that long for a signal, and return those that have come."""
        if not self._unread:
            waiting.ready(self._wakeups, seconds)
        with self._lock:
            self._read()
            come, self._unread = self._unread, []
        return come

    def wake(self) -> None:
        """Make `wait` return with no signal, from another thread."""
        self.deliver(0)

    def deliver(self, number: int) -> None:
        """Pass on a signal that another thread has received."""
        with trace.ignoring(BlockingIOError):  # a full pipe wakes the reader anyway
            os.write(self._writer, bytes([number]))

    def peek(self) -> list[int]:
        """Return the unread signals to another thread, and leave them unread.

        The kernel hands a signal to the main thread even if that is stuck, until a mask changes.
        """
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [*ENDING, RUN_CANCELLED])
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        with self._lock:
            self._read()
            return list(self._unread)

    def _read(self) -> None:
        if waiting.ready(self._wakeups, 0):
            self._unread += filter(None, os.read(self._wakeups, 256))


class Ended(Exception):
    """The run is over before its time, for this reason."""

    def __init__(self, verdict: Verdict, number: int | None = None) -> None:
        self.verdict, self.signal = verdict, number


class Watch:
    """The place where a run waits, and is interrupted by a signal or by any of the conditions.

    `ending` returns the signals that end the run at that moment, and `on_signal` is called with any other.
    """

    def __init__(
        self,
        clock: Clock,
        signals: Signals,
        *conditions: Condition,
        ending: Callable[[], Collection[int]] = lambda: ENDING,
        on_signal: Callable[[int], None] = lambda number: None,
    ) -> None:
        self.clock, self.signals, self.conditions = clock, signals, list(conditions)
        self.ending, self._on_signal = ending, on_signal
        self.deadline: _Reason | None = None
        self._checks, self._is_checking = Timer(_CHECK_EVERY, clock, first=0), False

    def pause(self, seconds: float) -> None:
        """Sleep for that long or until any signal, and raise Ended if the run is over."""
        self._await_signals(seconds)
        if self._checks.is_due():
            self.check()

    def wait_for_change(self, seconds: float, detector: ChangeDetector) -> bool:
        """Pause, but read the record only when the detector says so. Return whether it did."""
        self._await_signals(seconds)
        is_due = detector.is_due()
        if is_due or self._checks.is_due():
            self.check(reads_files=is_due)
        return is_due

    def _await_signals(self, seconds: float) -> None:
        if threading.current_thread() is threading.main_thread():
            waiting.note_progress()
        for number in self.signals.wait(seconds):
            trace.event("got", signal_name(number))
            if number in self.ending():
                raise Ended(Verdict.signalled(number), number)
            self._on_signal(number)

    def check(self, *, reads_files: bool = True) -> None:
        """Raise Ended if any condition holds."""
        self._checks.restart()
        self._is_checking = True
        try:
            for condition in self.conditions:
                if (reads_files or not isinstance(condition, on_file)) and (verdict := condition()):
                    raise Ended(verdict)
        finally:
            self._is_checking = False

    def peek(self) -> Verdict | None:
        """Check from within some other wait, and return the verdict. The next check will come to the same one."""
        if self._is_checking or threading.current_thread() is not threading.main_thread():
            return None
        try:
            self.check()
        except Ended as ended:
            return ended.verdict
        return None

    def start_over(self, *conditions: Condition) -> None:
        """Drop the deadline, and watch for these conditions only."""
        self.conditions, self.deadline = list(conditions), None

    def add(self, condition: Condition) -> None:
        self.conditions.append(condition)

    def add_every(self, seconds: float, condition: Condition, *, after: float = 0) -> None:
        """Add a condition that costs too much to check at every turn. Its first check is `after` that many seconds."""
        timer = Timer(seconds, self.clock, first=after)
        self.add(lambda: condition() if timer.is_due() else None)

    def add_deadline(self, seconds: float, why: str) -> None:
        """End the run as timed out after that long."""
        self.deadline = end, verdict = self.clock.now() + seconds, Verdict.timed_out(why)
        self.add(lambda: verdict if self.clock.now() >= end else None)


class on_file:
    """A condition that is read from a record. A hiccup of the file server is no cancel."""

    def __init__(self, read: Condition) -> None:
        self.read = read

    def __call__(self) -> Verdict | None:
        with trace.ignoring(OSError, AicrunError):
            return self.read()
        return None


def death_of(processes: Sequence[Process], why: str) -> Condition:
    """Return a condition that cancels the run once any of these processes has died."""
    return lambda: Verdict.cancelled(why) if any(process.alive() is False for process in processes) else None


class Cutoff:
    """When a run is to end, and why. Whoever learns that notes it here, for a `Failsafe` to enforce."""

    def __init__(self) -> None:
        self.ended: _Reason | None = None
        self.limit: _Reason | None = None
        self.last_signal: tuple[Process, int] | None = None

    def end(self, verdict: Verdict, *, ago: float = 0) -> None:
        """Note that the run is to end. The first reason stands."""
        self.ended = self.ended or (time.monotonic() - ago, verdict)

    def set_limit(self, when: float, verdict: Verdict) -> None:
        """Take the run to be over at that time. This is for a client, whose watch does not keep the time limit."""
        self.limit = when, verdict

    def clear_limit(self) -> None:
        self.limit = None

    def set_last_signal(self, process: Process, number: int) -> None:
        """Name a signal to send before giving up. A run must not go on once its client has reported its end."""
        self.last_signal = process, number


class Failsafe:
    """A thread that enforces the end of a run, though an engine, a controller or a file system hangs.

    It touches no file. It learns that the run is to end from the watch and from its `cutoff`, and then calls
    `force_stop` and `give_up` at the times that waiting.py gives. `ending` defaults to the watch's signals.
    """

    def __init__(
        self,
        watch: Watch | None,
        grace: float,
        place: Path,
        ending: Collection[int] = (),
        *,
        force_stop: Callable[[], object] = lambda: None,
        give_up: Callable[[Verdict], object] = lambda verdict: None,
        timeout: float = 0,
        may_speak: Callable[[], bool] = lambda: True,
    ) -> None:
        self._watch, self._grace, self._place, self._ending = watch, grace, place, ending
        self._force_stop, self._give_up, self._may_speak = force_stop, give_up, may_speak
        self._timeout = timeout  # before there is a time limit: for how long the process may be stuck
        self.cutoff = Cutoff()
        self._stuck_for, self._has_forced_stop, self._is_on, self._is_looking = 0.0, False, False, True
        self._entered = contextlib.ExitStack()
        self._deadline = waiting.Deadline(poll=self._peek)

    def start(self) -> None:
        self._is_on = True
        self._entered.enter_context(self._deadline)
        threading.Thread(target=self._count_down, daemon=True).start()

    def stop(self) -> None:
        self._is_on = False
        self._entered.close()

    def end(self, verdict: Verdict, *, ago: float = 0) -> None:
        """Start counting, unless that has begun."""
        self.cutoff.end(verdict, ago=ago)

    def stop_looking(self) -> None:
        """Stop checking the watch during waits. The teardown leaves a sentinel, which is no reason to hurry."""
        self._is_looking = False

    def _peek(self) -> None:
        if self._watch and self._is_looking and not self.cutoff.ended and (verdict := self._watch.peek()):
            self.end(verdict)

    def _count_down(self) -> None:
        progress = waiting.progress()
        while True:
            time.sleep(waiting.SLICE)
            if not self._is_on:
                return
            # Counted and not clocked, so that a process which was stopped does not blame the file system.
            before, progress = progress, waiting.progress()
            self._stuck_for = self._stuck_for + waiting.SLICE if progress == before else 0
            if self._stuck_for == waiting.TELL_AFTER and self._may_speak():
                in_thread(lambda: messages.note(f"waiting for a file system, such as that of {self._place}"))
            for number in self._watch.signals.peek() if self._watch else ():
                if self._watch and number in (self._ending or self._watch.ending()):
                    self.end(Verdict.signalled(number))
            if due := self._due():
                self._enforce(*due)
            elif self._timeout and self._stuck_for > self._timeout + self._grace + _GIVE_UP:
                limit = text.duration(self._timeout)
                self._abandon(Verdict.timed_out(f"a file system has hung for more than {limit}, the --timeout"))

    def _due(self) -> _Reason | None:
        reasons = (self.cutoff.ended, self.cutoff.limit, self._watch and self._watch.deadline)
        come = [reason for reason in reasons if reason and reason[0] <= time.monotonic()]
        return min(come, key=lambda reason: reason[0], default=None)

    def _enforce(self, since: float, verdict: Verdict) -> None:
        self._deadline.end_by(since + self._grace + _GIVE_UP_CALLS)
        late = time.monotonic() - since
        if late >= _FORCE_STOP and not self._has_forced_stop:
            self._has_forced_stop = True
            in_thread(self._force_stop)
        if late >= self._grace + _GIVE_UP and self._stuck_for >= _STUCK:
            self._abandon(verdict)

    def _abandon(self, verdict: Verdict) -> None:
        if self.cutoff.last_signal:
            process, number = self.cutoff.last_signal
            process.signal(number)
        self._give_up(verdict)

    def await_stuck(self) -> bool:
        """Wait until the process is stuck. Return False if it gets to its end without."""
        while self._is_on and self._stuck_for < _STUCK:
            time.sleep(waiting.SLICE)
        return self._is_on


def in_thread(action: Callable[[], object], timeout: float = 0) -> threading.Thread:
    """Run the action in a thread, since it may hang as well."""
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(timeout)
    return thread
