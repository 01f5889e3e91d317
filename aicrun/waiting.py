"""When aicrun gives up on something that does not answer.

Each wait is a `Wait` with a timeout of its own. Whoever must not be held up for that long enters a `Deadline`, which
limits all waits for programs until it is left. Such a wait raises Unreachable at the first of these:

    its own timeout
    the `each` of any Deadline that the process is in
    the end of such a Deadline, though the program gets 5 s, or 1 s if another has just hung

Within a Deadline that limits anything, a program that has hung once is not asked again.

The Deadline that has an end is the `Failsafe`'s, in runs/watch.py. A call into a file system cannot be cut short, so
the failsafe also watches this process's progress from a thread. Counted from a cancel, or from the run's time limit:

    2 s            the command is stopped, unless the teardown has got that far
    grace + 6 s    the Deadline ends
    grace + 7 s    a process that has made no progress for 2 s exits, and leaves the rest to its watchdog or session

Only this module has the state behind that: the entered deadlines, the progress, and the waits that have been named to
the user. It is the whole process's, since a teardown calls engines from several threads and the failsafe has its own.
"""

import contextlib
import math
import select
import time
from collections.abc import Callable, Iterator

from aicrun import messages, text
from aicrun.errors import Unreachable

TELL_AFTER, _TELL_AGAIN = 4, 60
SLICE = 0.25
Pause = Callable[[float], None]  # sleeps, and raises if the run is cancelled meanwhile
_LAST_CHANCE, _MOMENT = 5, 1

_deadlines: list["Deadline"] = []  # those that have been entered
_told: dict[str, float] = {}  # when each long wait was last named
_progress = _idle = 0


class Deadline:
    """A limit on all waits for other programs, for as long as it is entered. Deadlines nest, and the tightest decides.

    `each` limits every single wait, and `end_by` all of them together. `poll` is called during each such wait.
    """

    def __init__(self, *, each: float = math.inf, poll: Callable[[], None] = lambda: None) -> None:
        self.each, self.poll = each, poll
        self.end = math.inf  # by time.monotonic
        self.hung: set[str] = set()  # the programs that have hung

    def __enter__(self) -> "Deadline":
        _deadlines.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self in _deadlines:  # a fork may have left it
            _deadlines.remove(self)
        _note_hung(self.hung)

    def end_by(self, end: float) -> None:
        """Bring the end forward to that time."""
        self.end = min(self.end, end)


class Wait:
    """One wait, whose owner calls `tick` several times a second.

    `party` names a program that should answer quickly. A wait without one has only its own timeout.
    """

    def __init__(self, what: str, timeout: float = math.inf, party: str = "") -> None:
        self.what, self.timeout, self.party = what, timeout, party
        self.began = time.monotonic()
        if any(party in deadline.hung for deadline in _entered()):
            raise Unreachable(f"{party} does not answer.")

    def tick(self) -> None:
        """Raise Unreachable once the time is up, and say what a long wait is for."""
        note_progress()
        waited = time.monotonic() - self.began
        for deadline in _entered() if self.party else ():
            deadline.poll()
        if waited >= self._allowed():
            self.failed()
            raise Unreachable(f"{self.party or self.what} gave no answer in {text.duration(waited)}.")
        if waited >= TELL_AFTER and time.monotonic() - _told.get(self.what, -math.inf) >= _TELL_AGAIN:
            _told[self.what] = time.monotonic()
            messages.note(f"waiting for {self.what} ({text.duration(waited)} so far)")

    def failed(self) -> None:
        """Note that the program has failed. If that took long, it counts as hung."""
        if self.party and time.monotonic() - self.began >= TELL_AFTER:
            _note_hung({self.party})

    def _allowed(self) -> float:
        if not self.party:
            return self.timeout
        at_least = _MOMENT if has_hung() else _LAST_CHANCE
        return min([self.timeout, *(min(one.each, max(one.end - self.began, at_least)) for one in _entered())])


def has_hung() -> bool:
    """Return whether a program has hung within the present deadlines."""
    return any(deadline.hung for deadline in _entered())


def is_late() -> bool:
    """Return whether the end of a deadline has passed."""
    return any(time.monotonic() > deadline.end for deadline in _entered())


def leave_deadlines() -> None:
    """Leave all deadlines. This is for a fork that nobody waits for."""
    _deadlines.clear()


def _entered() -> tuple[Deadline, ...]:
    """Return a copy of the entered deadlines, since another thread may enter or leave one meanwhile."""
    return tuple(_deadlines)


def _note_hung(parties: set[str]) -> None:
    for deadline in _entered():
        if min(deadline.each, deadline.end) < math.inf:
            deadline.hung |= parties


def note_progress() -> None:
    """Note that this process is not stuck. Long work that involves no `Wait` calls this every now and then."""
    global _progress
    _progress += 1


def progress() -> int:
    """Return a count that stands still only while this process is stuck in a system call."""
    if _idle:
        note_progress()
    return _progress


@contextlib.contextmanager
def idle() -> Iterator[None]:
    """Mark a system call that may rightly block for any time, such as a write to a pager."""
    global _idle
    _idle += 1
    try:
        yield
    finally:
        _idle -= 1
        note_progress()


def ready(descriptor: int, seconds: float | None, *, writing: bool = False) -> bool:
    """Wait until a descriptor is ready, and return whether it is. Unlike select(), this takes one above 1023."""
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT if writing else select.POLLIN)
    return bool(poll.poll(None if seconds is None else seconds * 1000))
