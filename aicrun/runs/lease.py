"""The lease: a run ends once its runner has been silent for too long. The session and each job see to that."""

from aicrun import trace
from aicrun.clock import Clock, Timer
from aicrun.errors import AicrunError
from aicrun.records.heartbeat import Monitor
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs.plan import Plan

_PART = 0.1  # of the lease: the time between two writes of the pulse, and between two reads
_STALL = 5  # between two checks
_SESSION_FIRST = 5  # a session that lives ends the run more tidily than its jobs can


class Lease:
    """The check that the runner is still heard. Only a change in its pulse counts, timed by this host's clock."""

    def __init__(self, record: Record, seconds: float, clock: Clock, *, age: float = 0) -> None:
        self.record, self.seconds, self.clock = record, seconds, clock
        self._monitor = Monitor(record.heartbeat, clock)
        self._monitor.poll()
        self._checked, self._extended = clock.now(), False
        self._length = seconds * (1 + _PART)  # the runner may have been heard that long after its last pulse
        self._end = self._checked + self._length - age
        self._reading = Timer(seconds * _PART, clock)

    def check(self) -> Verdict | None:
        """Return the verdict that ends the run, once the lease has run out."""
        is_heard = (self._reading.is_due() or self.clock.now() >= self._end) and self._monitor.poll()
        now = self.clock.now()
        if is_heard:
            self._end, self._extended = now + self._length, False
        elif now - self._checked > _STALL and not self._extended:
            # A file server that has kept us waiting has kept the runner's pulse waiting too.
            self._end, self._extended = max(self._end, now + min(self.seconds, 2 * _STALL)), True
        self._checked = now
        if now < self._end:
            return None
        return Verdict.infrastructure("cancel", f"cancelled: nothing was heard from the runner for {self.seconds:g} s")


class Renewal:
    """The runner's side of a lease. It is heard each second, and that is put on file only as often as is needed."""

    def __init__(self, record: Record, seconds: float, clock: Clock) -> None:
        self._heartbeat, self._seconds = record.heartbeat, seconds
        self._writing = Timer(seconds * _PART, clock, first=0)

    @staticmethod
    def of_run(root: Record, clock: Clock) -> "Renewal":
        """Return the renewal for a run that this runner has not started. Without a plan it errs on the quick side."""
        plan = None
        with trace.ignoring(AicrunError, OSError):
            plan = root.read("plan", Plan)
        return Renewal(root, plan.lease if plan else _STALL, clock)

    def renew(self) -> None:
        if self._seconds and self._writing.is_due():
            self._heartbeat.pulse()


class JobLease(Lease):
    """A job's own check of the lease, for the time when the run has no session."""

    @staticmethod
    def of(root: Record, clock: Clock) -> "JobLease | None":
        """Return the run's lease, if it has one. It may have run out while the job waited in the queue."""
        with trace.ignoring(AicrunError, OSError):  # the session still checks it
            if (plan := root.read("plan", Plan)) and plan.lease:
                return JobLease(root, plan.lease * (1 + _PART) + _SESSION_FIRST, clock, age=root.heartbeat.age())
        return None

    def check(self) -> Verdict | None:
        if verdict := super().check():
            with trace.ignoring(OSError):  # this job ends all the same
                self.record.cancel(verdict)  # for the run's other jobs, and for whoever adopts it
        return verdict
