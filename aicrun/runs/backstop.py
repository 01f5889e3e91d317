"""Making a cancel or a time limit take effect though an engine, a controller or a file system hangs.

A call to a program can be cut short, but one into a file system cannot. So a thread that touches no file
keeps the time. Counted from the moment at which the run is to end:

    2 s            first aid: the command is stopped, unless the teardown has got that far
    grace + 6 s    programs that have not answered are given up
    grace + 7 s    a process that is stuck gives up too, and exits
"""

import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

from aicrun import messages, text, waiting
from aicrun.records.verdict import Verdict
from aicrun.runs.watch import Watch

FIRST_AID, GIVE_UP_CALLS, GIVE_UP = 2, 6, 7
HUNG = "A file system hangs. The clean-up goes on when it is back."
_STUCK = 2


class Backstop:
    """Enforces the end of a run from a thread, once `start` is called. `ending` defaults to the watch's signals."""

    def __init__(
        self,
        watch: Watch | None,
        grace: float,
        place: Path,
        ending: Collection[int] = (),
        *,
        first_aid: Callable[[], object] = lambda: None,
        give_up: Callable[[Verdict], object] = lambda verdict: None,
        timeout: float = 0,
        may_speak: Callable[[], bool] = lambda: True,
    ) -> None:
        self.watch, self.grace, self.place, self.ending = watch, grace, place, ending
        self.first_aid, self.give_up, self.may_speak = first_aid, give_up, may_speak
        self.last_aid: Callable[[], object] = lambda: None  # just before it gives up; it must not hang
        self.deadline: tuple[float, Verdict] | None = None  # for an owner without a watch of its own
        self.timeout = timeout  # before there is a deadline: for how long the process may be stuck
        self._ended: tuple[float, Verdict] | None = None
        self._stuck_for, self._is_aided, self._is_on = 0.0, False, False

    def start(self) -> None:
        self._is_on = True
        waiting.meanwhile = self._glance
        threading.Thread(target=self._keep_time, daemon=True).start()

    def stop(self) -> None:
        self._is_on = False
        waiting.relax()

    def end(self, verdict: Verdict, *, ago: float = 0) -> None:
        self._ended = self._ended or (time.monotonic() - ago, verdict)

    def stop_looking(self) -> None:
        """The teardown leaves a sentinel of its own, which is no reason to hurry."""
        waiting.meanwhile = None

    def _glance(self) -> None:
        if self.watch and not self._ended and (verdict := self.watch.glance()):
            self.end(verdict)

    def _keep_time(self) -> None:
        steps = waiting.steps
        while True:
            time.sleep(waiting.SLICE)
            if not self._is_on:
                return
            # Counted and not clocked, so that a process which was stopped does not blame the file system.
            is_stuck = steps == waiting.steps and not waiting.is_idle()
            self._stuck_for = self._stuck_for + waiting.SLICE if is_stuck else 0
            steps = waiting.steps
            if self._stuck_for == waiting.TELL_AFTER and self.may_speak():
                aside(lambda: messages.note(f"waiting for a file system, such as that of {self.place}"))
            for number in self.watch.signals.peek() if self.watch else ():
                if self.watch and number in (self.ending or self.watch.ending):
                    self.end(Verdict.signalled(number))
            if due := self._due():
                self._enforce(*due)
            elif self.timeout and self._stuck_for > self.timeout + self.grace + GIVE_UP:
                limit = text.duration(self.timeout)
                self._give_up(Verdict.timed_out(f"a file system has hung for more than {limit}, the --timeout"))

    def _due(self) -> tuple[float, Verdict] | None:
        reasons = (self._ended, self.deadline, self.watch and self.watch.deadline)
        come = [reason for reason in reasons if reason and reason[0] <= time.monotonic()]
        return min(come, key=lambda reason: reason[0], default=None)

    def _enforce(self, since: float, verdict: Verdict) -> None:
        waiting.hurry(since + self.grace + GIVE_UP_CALLS)
        late = time.monotonic() - since
        if late >= FIRST_AID and not self._is_aided:
            self._is_aided = True
            aside(self.first_aid)
        if late >= self.grace + GIVE_UP and self._stuck_for >= _STUCK:
            self._give_up(verdict)

    def _give_up(self, verdict: Verdict) -> None:
        self.last_aid()
        self.give_up(verdict)

    def await_stuck(self) -> bool:
        """For a first aid that is needed only then. False if the process gets to its end without."""
        while self._is_on and self._stuck_for < _STUCK:
            time.sleep(waiting.SLICE)
        return self._is_on


def aside(action: Callable[[], object], patience: float = 0) -> threading.Thread:
    """In a thread, since it may hang as well."""
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(patience)
    return thread
