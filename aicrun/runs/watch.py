"""Everything that can end a run early, behind one way to wait."""

import os
import select
import signal
import time
from collections.abc import Callable, Iterable, Sequence

from aicrun import trace
from aicrun.errors import AicrunError
from aicrun.records.identity import Process
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict, signal_name

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
Condition = Callable[[], Verdict | None]
_CHECK_EVERY = 0.1


class Ended(Exception):
    def __init__(self, verdict: Verdict, number: int | None = None) -> None:
        self.verdict, self.signal = verdict, number


class Watch:
    """Signals only write to a pipe, so no handler ever interrupts a write-ahead or a teardown."""

    def __init__(self, *conditions: Condition) -> None:
        self.conditions = list(conditions)
        self.on_signal: Callable[[int], None] = lambda number: None
        self._checked = 0.0
        self._wakeups, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self.catch(ENDING)

    @staticmethod
    def catch(numbers: Iterable[int]) -> None:
        for number in numbers:
            if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays nohup
                signal.signal(number, lambda *_: None)

    def pause(self, seconds: float) -> None:
        """Returns early on any signal, and raises Ended if the run is over."""
        if select.select([self._wakeups], [], [], seconds)[0]:
            for number in os.read(self._wakeups, 256):
                trace.event("got", signal_name(number))
                if number in ENDING:
                    raise Ended(Verdict.cancelled(f"aicrun got {signal_name(number)}", number), number)
                self.on_signal(number)
        if time.monotonic() - self._checked >= _CHECK_EVERY * 0.9:
            self.check()

    def check(self) -> None:
        self._checked = time.monotonic()
        for condition in self.conditions:
            if verdict := condition():
                raise Ended(verdict)


def every(seconds: float, condition: Condition) -> Condition:
    """For one that costs too much to make at every turn."""
    due = 0.0

    def when_due() -> Verdict | None:
        nonlocal due
        if time.monotonic() < due:
            return None
        due = time.monotonic() + seconds
        return condition()

    return when_due


def sentinel(record: Record) -> Condition:
    def condition() -> Verdict | None:
        with trace.ignoring(OSError, AicrunError):  # a hiccup of the file server is no cancel
            return record.cancellation()
        return None

    return condition


def death_of(processes: Sequence[Process], why: str) -> Condition:
    return lambda: Verdict.cancelled(why) if any(process.alive() is False for process in processes) else None


def deadline(seconds: float, why: str) -> Condition:
    end = time.monotonic() + seconds
    return lambda: Verdict.timed_out(why) if seconds and time.monotonic() >= end else None
