"""Everything that can end a run early, behind one way to wait."""

import threading
from collections.abc import Callable, Collection, Sequence

from aicrun import trace, waiting
from aicrun.clock import Clock
from aicrun.errors import AicrunError
from aicrun.records.identity import Process
from aicrun.records.lookout import Lookout
from aicrun.records.verdict import Verdict, signal_name
from aicrun.runs.signals import ENDING, Signals

Condition = Callable[[], Verdict | None]  # gives the verdict once the run has to end
_CHECK_EVERY = 0.09  # a little under the usual pause, so that each of those ends with a check


class Ended(Exception):
    """The run is over before its time, for this reason."""

    def __init__(self, verdict: Verdict, number: int | None = None) -> None:
        self.verdict, self.signal = verdict, number


class Watch:
    """Whoever waits, waits here, and so is interrupted by a signal or by any of the conditions."""

    def __init__(self, clock: Clock, signals: Signals, *conditions: Condition) -> None:
        self.clock, self.signals, self.conditions = clock, signals, list(conditions)
        self.on_signal: Callable[[int], None] = lambda number: None
        self.ending: Collection[int] = ENDING  # the signals that end the run
        self.deadline: tuple[float, Verdict] | None = None
        self._checked, self._is_checking = 0.0, False

    def pause(self, seconds: float) -> None:
        """Returns early on any signal, and raises Ended if the run is over."""
        self._await_signals(seconds)
        if self.clock.now() - self._checked >= _CHECK_EVERY:
            self.check()

    def doze(self, seconds: float, lookout: Lookout) -> bool:
        """As `pause`, for a wait that may be long. Returns whether the lookout had it read what is on file."""
        self._await_signals(seconds)
        is_due = lookout.is_due()
        if is_due or self.clock.now() - self._checked >= _CHECK_EVERY:
            self.check(reads_files=is_due)
        return is_due

    def _await_signals(self, seconds: float) -> None:
        if threading.current_thread() is threading.main_thread():
            waiting.step()
        for number in self.signals.wait(seconds):
            trace.event("got", signal_name(number))
            if number in self.ending:
                raise Ended(Verdict.signalled(number), number)
            self.on_signal(number)

    def check(self, *, reads_files: bool = True) -> None:
        self._checked, self._is_checking = self.clock.now(), True
        try:
            for condition in self.conditions:
                if (reads_files or not isinstance(condition, on_file)) and (verdict := condition()):
                    raise Ended(verdict)
        finally:
            self._is_checking = False

    def glance(self) -> Verdict | None:
        """From within some other wait. The next check will come to the same verdict."""
        if self._is_checking or threading.current_thread() is not threading.main_thread():
            return None
        try:
            self.check()
        except Ended as ended:
            return ended.verdict
        return None

    def route_signals(self, ending: Collection[int], others: Callable[[int], None] = lambda number: None) -> None:
        """From now on the `ending` signals end the run, and `others` is called with any other."""
        self.ending, self.on_signal = ending, others

    def start_over(self, *conditions: Condition) -> None:
        """Drop the deadline, and watch for these conditions only."""
        self.conditions, self.deadline = list(conditions), None

    def add(self, condition: Condition) -> None:
        self.conditions.append(condition)

    def add_every(self, seconds: float, condition: Condition, *, after: float = 0) -> None:
        """Add one that costs too much to check at every turn. Its first check is `after` that many seconds."""
        due = self.clock.now() + after

        def when_due() -> Verdict | None:
            nonlocal due
            if self.clock.now() < due:
                return None
            due = self.clock.now() + seconds
            return condition()

        self.add(when_due)

    def add_deadline(self, seconds: float, why: str) -> None:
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
    return lambda: Verdict.cancelled(why) if any(process.alive() is False for process in processes) else None
