"""Telling from another host whether a process is still there.

The process keeps changing a file. Hosts' clocks are never compared, so a reader goes by one of two things:

    the file's age, by the file server's clock     one look is enough, and `beat` costs the writer one call
    changes of its content, by the reader's own    a `Monitor` follows these, and the writer must `pulse`
"""

from pathlib import Path

from aicrun import text, trace
from aicrun.clock import Clock
from aicrun.records import files, identity, nfs

EVERY, SILENCE = 6, 30  # seconds between two beats, and without one until the process counts as gone
_PULSES_MISSED = 3


class Heartbeat:
    """The file by which a process shows that it lives. The time of the file `origin` stands in for a first beat.

    A beat that cannot be written is no reason to stop working, so writers ignore all errors.
    """

    def __init__(self, path: Path, origin: Path | None = None) -> None:
        self.path, self._origin = path, origin or path

    def beat(self) -> None:
        """Touch the file."""
        with trace.ignoring(OSError):
            self.path.touch()

    def pulse(self, next_within: int = 1) -> None:
        """Beat so that a `Monitor` sees it, and promise the next pulse within that many seconds."""
        with trace.ignoring(OSError):
            self.path.write_text(f"{files.new_token()} {next_within}")

    def age(self) -> float:
        """Return the seconds since the last beat."""
        status = nfs.status(self.path) or nfs.status(self._origin)
        return nfs.server_time(self.path.parent) - status.st_mtime if status else 0

    def has_stopped(self) -> bool | None:
        """Return whether the beats have stopped. None means unknown, as for a process that has never beaten."""
        return nfs.is_older(self.path, SILENCE)

    def stopped_before_boot(self) -> bool:
        """Return whether the last beat precedes this host's boot. That tells a reboot from a twin of the same name."""
        last = self.path if nfs.exists(self.path) else self._origin
        return bool(nfs.is_older(last, max(SILENCE, identity.uptime())))


class Monitor:
    """A reader's view of one heartbeat's pulses."""

    def __init__(self, heartbeat: Heartbeat, clock: Clock) -> None:
        self._path, self._clock = heartbeat.path, clock
        self._last, self._changed_at = "", clock.now()
        self.pulses = 0  # how many it has seen, with the one that was there at first

    def poll(self) -> bool:
        """Read the file, and return whether it has changed."""
        pulse = nfs.text(self._path)
        if pulse == self._last:
            return False
        self._last, self._changed_at = pulse, self._clock.now()
        self.pulses += bool(pulse)
        return True

    @property
    def overdue_at(self) -> float:
        """The time by which three pulses will have been missed. One that is absent or torn promises one second."""
        promised = self._last.partition(" ")[2]
        return self._changed_at + _PULSES_MISSED * max(int(promised) if text.is_number(promised) else 1, 1)
