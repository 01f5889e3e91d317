"""--per-node: noticing a rank that is gone without a word, for which the others would wait until the time limit."""

from aicrun import trace
from aicrun.clock import Clock
from aicrun.head.follower import Follower
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs.rendezvous import Rendezvous
from aicrun.runs.teardown import EXEC_KILLED

_SILENCE, _ABSENCE = 30, 120  # a file server may hold up one node and not the others


class RollCall:
    """It matters on SPUR. On Slurm, srun has told the launcher long before."""

    def __init__(self, root: Record, clock: Clock) -> None:
        self.root, self.clock = root, clock
        self._missed: dict[tuple[str, str], float] = {}  # since when, by submission and rank

    def take(self, main: Follower) -> None:
        present = {script.header.rank: script for script in main.scripts.records}
        if "running" not in main.scripts.activities:
            self._missed.clear()
            return
        meeting = Rendezvous.of(max(present.values(), key=lambda script: script.header.serial))
        with trace.ignoring(OSError):
            if meeting.first_failure():
                return
        count = max(map(main.copies, main.statuses.values()), default=0)
        for rank in {*present, *map(str, range(count))}:
            with trace.ignoring(OSError):
                if verdict := self._fate(main, rank, present.get(rank)):
                    meeting.declare(rank, verdict)

    def _fate(self, main: Follower, rank: str, script: Record | None) -> Verdict | None:
        key = main.submission.job.token, rank
        if script and main.scripts.activity_of(script) != "silent":
            self._missed.pop(key, None)
            own = script.verdict()  # its watchdog may have written that
            return own._replace(node=script.progress().node) if own and own.code else None
        missed_for = self.clock.now() - self._missed.setdefault(key, self.clock.now())
        if script is None:
            never = Verdict.infrastructure("scheduler", "it never started. `aicrun doctor` checks a node's set-up")
            return never if missed_for > _ABSENCE else None
        node = script.progress().node
        # No rank leaves before all have passed or one has failed, so a job that is ending has lost one.
        is_ending = any(status.state in ("COMPLETING", "FAILED") for status in main.statuses.values())
        if is_ending or script.header.creator.alive() is False:
            return None if (own := script.verdict()) and not own.code else EXEC_KILLED._replace(node=node)
        lost = Verdict.infrastructure("scheduler", f"it has given no sign of life for {_SILENCE} s")
        return lost._replace(node=node) if missed_for > _SILENCE else None
