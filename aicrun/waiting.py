"""Waiting for what may never answer. Each wait says what it is for, and a cancel brings its end forward."""

import contextlib
import math
import select
import time
from collections.abc import Callable, Iterator

from aicrun import messages, text
from aicrun.errors import Unreachable

TELL_AFTER, _TELL_AGAIN = 4, 60
SLICE = 0.25
# Even in a hurry a program gets this long, or only a moment if another has just proved to hang.
_LAST_CHANCE, _MOMENT = 5, 1

meanwhile: Callable[[], None] | None = None  # looks for a cancel while a program keeps us waiting
steps = 0  # where this stops growing, the process is stuck in a system call
_idle = 0
_hurry_until = _each = math.inf
_silent: set[str] = set()
_told: dict[str, float] = {}


class Wait:
    """One wait. Its owner calls `tick` several times a second. `party` is a program that should answer quickly."""

    def __init__(self, what: str, timeout: float = math.inf, party: str = "") -> None:
        self.what, self.timeout, self.party = what, timeout, party
        self.began = time.monotonic()
        if party in _silent:
            raise Unreachable(f"{party} does not answer.")

    def tick(self) -> None:
        """Raises Unreachable once the time is up."""
        step()
        waited = time.monotonic() - self.began
        if self.party and meanwhile:
            meanwhile()
        if waited >= self._allowed():
            self.failed()
            raise Unreachable(f"{self.party or self.what} gave no answer in {text.duration(waited)}.")
        if waited >= TELL_AFTER and time.monotonic() - _told.get(self.what, -math.inf) >= _TELL_AGAIN:
            _told[self.what] = time.monotonic()
            messages.note(f"waiting for {self.what} ({text.duration(waited)} so far)")

    def failed(self) -> None:
        """Where time is short, a program that was slow to fail is not asked again."""
        is_short = min(_hurry_until, _each) < math.inf
        if self.party and is_short and time.monotonic() - self.began >= TELL_AFTER:
            _silent.add(self.party)

    def _allowed(self) -> float:
        if not self.party:
            return self.timeout
        return min(self.timeout, _each, max(_hurry_until - self.began, _MOMENT if _silent else _LAST_CHANCE))


def step() -> None:
    """A sign that this process is getting on."""
    global steps
    steps += 1


@contextlib.contextmanager
def idle() -> Iterator[None]:
    """For a system call that may rightly block for any time, such as a write to a pager."""
    global _idle
    _idle += 1
    try:
        yield
    finally:
        _idle -= 1
        step()


def is_idle() -> bool:
    return _idle > 0


def hurry(until: float) -> None:
    """Somebody waits for this process to end. From this time on, programs that have not answered are given up."""
    global _hurry_until
    _hurry_until = min(_hurry_until, until)


def met_silence() -> bool:
    """Whether a program has hung within the present block or hurry."""
    return bool(_silent)


def is_late() -> bool:
    return time.monotonic() > _hurry_until


def relax() -> None:
    """Nobody waits for this process any more."""
    global _hurry_until, meanwhile
    _hurry_until, meanwhile = math.inf, None
    _silent.clear()


@contextlib.contextmanager
def briefly(seconds: float) -> Iterator[None]:
    """Within this block, a program that hangs costs that long once."""
    global _each
    before, _each = _each, min(_each, seconds)
    try:
        yield
    finally:
        _each = before
        if min(_hurry_until, _each) == math.inf:
            _silent.clear()


def ready(descriptor: int, seconds: float | None, *, writing: bool = False) -> bool:
    """As select(), which cannot take a descriptor above 1023."""
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT if writing else select.POLLIN)
    return bool(poll.poll(None if seconds is None else seconds * 1000))
