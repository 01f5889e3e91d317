"""--stall-timeout: notice that a run has gone silent, and say what its processes were waiting for."""

import os
import time
from collections.abc import Callable, Collection, Iterator

from aicrun import secrets, text, trace
from aicrun.containers import guard, labels
from aicrun.containers.context import EngineUse
from aicrun.errors import AicrunError
from aicrun.health import process_details
from aicrun.node.output import Output
from aicrun.probe import Probe
from aicrun.records.identity import Process, stat_of
from aicrun.records.record import Record
from aicrun.records.verdict import Finding, Verdict
from aicrun.runs import processes

CAUSE = "stall"
_MOST, _WIDTH = 20, 160
# By psutil's word, or by the first letter of what ps shows in a container.
_STATES = {"sleeping": "asleep", "disk-sleep": "blocked", "tracing-stop": "stopped", "zombie": "dead"}
_STATES |= {"R": "running", "S": "asleep", "D": "blocked", "T": "stopped", "t": "stopped", "Z": "dead"}


class Stall:
    """A limit on the command's silence. `elsewhere` says for how long the run's other nodes have been silent."""

    def __init__(
        self,
        record: Record,
        output: Output,
        limit: float,
        spared: Callable[[], Collection[Process]],
        elsewhere: Callable[[], float],
    ) -> None:
        self.record, self.output, self.limit, self.spared, self.elsewhere = record, output, limit, spared, elsewhere
        self._amount, self._since = output.amount(), time.monotonic()

    def check(self) -> Verdict | None:
        """Return a verdict once the silence has passed the limit."""
        now, amount = time.monotonic(), self.output.amount()
        if amount is None or amount != self._amount:
            self._amount, self._since = amount, now
        elif now - self._since > self.limit:
            self._since = max(self._since, now - self.elsewhere())
        if now - self._since <= self.limit:
            return None
        why = f"there was no output for {text.duration(self.limit)}, its --stall-timeout"
        advice = "If ranks wait for each other, look for the one that is busy elsewhere, and run with NCCL_DEBUG=INFO."
        return Verdict.timed_out(why)._replace(findings=(Finding(CAUSE, "unknown", *self.report(), advice),))

    def report(self) -> tuple[str, str]:
        """Return a heading, and a line for each process."""
        lines = [line[:_WIDTH] for line in (*self._in_containers(), *self._on_host())]
        more = [f"and {len(lines) - _MOST} more"] if len(lines) > _MOST else []
        return f"these processes were waiting on {os.uname().nodename}:", "\n".join(lines[:_MOST] + more)

    def _on_host(self) -> Iterator[str]:
        for process in sorted(processes.members(self.record, self.spared()), key=lambda process: process.pid):
            if stat_of(process.pid) and not guard.is_client(process):
                details = process_details.of(process.pid)
                place = Probe().read_or(f"/proc/{process.pid}/wchan")  # psutil does not tell that
                yield _line(str(process.pid), details.status, place, " ".join(secrets.masked_words(details.command)))

    def _in_containers(self) -> Iterator[str]:
        """Yield a line for each process in the exec's containers. Only the engine may look at those."""
        with trace.ignoring(AicrunError, OSError):  # the report does without an engine that hangs too
            for engine in (use.engine for use in EngineUse.all_of(self.record)):
                for container in engine.ids(f"{labels.EXEC}={self.record.header.token}"):
                    listing = engine.call("top", container, "-eo", "pid,stat,wchan:32,args", timeout=5).out
                    rows = (row.split(None, 3) for row in secrets.masked(listing).splitlines()[1:])
                    yield from (f"in container {container[:12]}, {_line(*row)}" for row in rows if len(row) == 4)


def _line(pid: str, state: str, place: str, command: str) -> str:
    where = f" in {place}" if place.strip("-0 ") else ""
    return f"{pid} {_STATES.get(state) or _STATES.get(state[:1], state)}{where}: {' '.join(command.split())}"
