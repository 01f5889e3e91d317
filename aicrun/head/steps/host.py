"""The exec in which a step runs, as the head node sees it: which it is, and whether it is still there."""

from aicrun.clock import Clock
from aicrun.errors import Refusal
from aicrun.head.steps import holding
from aicrun.records import lifecycle
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict

_PULSES = 2
_WITHOUT_PULSES = 3
_GONE = Verdict.cancelled("its exec is gone")


class Host:
    """It is unknown for as long as the run waits for its job."""

    def __init__(self, root: Record, clock: Clock) -> None:
        self.root, self.clock = root, clock
        self.record: Record | None = None
        self._pulses: set[str] = set()
        self._doubted_since: float | None = None

    def find(self, token: str | None) -> Record | None:
        """`token` is that of the one which an earlier connection has chosen."""
        kind = self.root.header.kind
        if kind == "alloc":
            self.record = holding.server_of(self.root)
        elif kind == "exec":
            self.record = self.root if self.root.progress().started else None
        elif token:
            self.record = next((one for one in self.root.scripts() if one.header.token == token), None)
        else:
            self.record = self._likeliest()
        return self.record

    def end(self) -> Verdict | None:
        """Why no step can run any more, if that is known."""
        if ended := self.root.sentinel():
            return ended
        if self.root.closing():
            return self.root.verdict() or _GONE
        if self.record and self.root.header.kind in ("exec", "run"):  # else the session knows better, and soon
            return self.record.verdict() or (None if lifecycle.may_have_keeper(self.record) else _GONE)
        return None

    def has_stopped_steps(self) -> bool:
        """Once it has an `end`: whether their output is complete."""
        return self.record is None or bool(
            self.record.closing() or self.root.closing() or self.root.header.kind == "exec"
        )

    def lives_on(self) -> bool:
        """Whether it has shown, since this was first asked, that it is not ending."""
        if self.record is None or self.record.verdict():
            return False
        if not self.record.header.is_script:
            self._doubted_since = self._doubted_since or self.clock.now()
            return self.clock.now() - self._doubted_since > _WITHOUT_PULSES
        self._pulses.add(self.record.last_pulse())
        return len(self._pulses - {""}) > _PULSES

    def _likeliest(self) -> Record | None:
        """One whose failure is being kept, or else the first that has GPUs."""
        if any(job.in_container and job.is_main for job in self.root.submissions()):
            raise Refusal(f"run {self.root.key} is in the scheduler's own container, where aicrun does not run.")
        live = [one for one in self.root.latest_scripts() if one.progress().started and not one.verdict()]
        live.sort(key=lambda one: (not one.try_read("kept", Verdict), not one.progress().gpus, one.header.rank))
        return live[0] if live else None
