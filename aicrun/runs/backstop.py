"""Making a cancel or a time limit take effect though an engine, a controller or a file system hangs.

A call to a program can be cut short, but one into a file system cannot. So a thread that touches no file
keeps the time. Counted from the moment at which the run is to end:

    2 s            first aid: the command is stopped, unless the teardown has got that far
    grace + 6 s    programs that have not answered are given up
    grace + 7 s    a process that is stuck gives up too, and exits
"""

import contextlib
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
        self._watch, self._grace, self._place, self._ending = watch, grace, place, ending
        self._first_aid, self._give_up, self._may_speak = first_aid, give_up, may_speak
        self._timeout = timeout  # before there is a time limit: for how long the process may be stuck
        self._last_aids: list[Callable[[], object]] = []
        self._limit: tuple[float, Verdict] | None = None
        self._ended: tuple[float, Verdict] | None = None
        self._stuck_for, self._is_aided, self._is_on, self._is_looking = 0.0, False, False, True
        self._entered = contextlib.ExitStack()
        self._deadline = waiting.Deadline(poll=self._glance)

    def start(self) -> None:
        self._is_on = True
        self._entered.enter_context(self._deadline)
        threading.Thread(target=self._keep_time, daemon=True).start()

    def stop(self) -> None:
        self._is_on = False
        self._entered.close()

    def add_last_aid(self, action: Callable[[], object]) -> None:
        """Have this called just before the process gives up. It must not hang."""
        self._last_aids.append(action)

    def set_limit(self, when: float, verdict: Verdict) -> None:
        """Take the run to be over at that time. This is for an owner without a watch of its own."""
        self._limit = when, verdict

    def clear_limit(self) -> None:
        self._limit = None

    def end(self, verdict: Verdict, *, ago: float = 0) -> None:
        """Note that the run is to end, and start counting."""
        self._ended = self._ended or (time.monotonic() - ago, verdict)

    def stop_looking(self) -> None:
        """Stop checking the watch during waits. The teardown leaves a sentinel, which is no reason to hurry."""
        self._is_looking = False

    def _glance(self) -> None:
        if self._watch and self._is_looking and not self._ended and (verdict := self._watch.glance()):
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
            if self._stuck_for == waiting.TELL_AFTER and self._may_speak():
                aside(lambda: messages.note(f"waiting for a file system, such as that of {self._place}"))
            for number in self._watch.signals.peek() if self._watch else ():
                if self._watch and number in (self._ending or self._watch.ending):
                    self.end(Verdict.signalled(number))
            if due := self._due():
                self._enforce(*due)
            elif self._timeout and self._stuck_for > self._timeout + self._grace + GIVE_UP:
                limit = text.duration(self._timeout)
                self._abandon(Verdict.timed_out(f"a file system has hung for more than {limit}, the --timeout"))

    def _due(self) -> tuple[float, Verdict] | None:
        reasons = (self._ended, self._limit, self._watch and self._watch.deadline)
        come = [reason for reason in reasons if reason and reason[0] <= time.monotonic()]
        return min(come, key=lambda reason: reason[0], default=None)

    def _enforce(self, since: float, verdict: Verdict) -> None:
        self._deadline.end_by(since + self._grace + GIVE_UP_CALLS)
        late = time.monotonic() - since
        if late >= FIRST_AID and not self._is_aided:
            self._is_aided = True
            aside(self._first_aid)
        if late >= self._grace + GIVE_UP and self._stuck_for >= _STUCK:
            self._abandon(verdict)

    def _abandon(self, verdict: Verdict) -> None:
        for action in self._last_aids:
            action()
        self._give_up(verdict)

    def await_stuck(self) -> bool:
        """Wait until the process is stuck. Return False if it gets to its end without."""
        while self._is_on and self._stuck_for < _STUCK:
            time.sleep(waiting.SLICE)
        return self._is_on


def aside(action: Callable[[], object], patience: float = 0) -> threading.Thread:
    """Run the action in a thread, since it may hang as well."""
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(patience)
    return thread
