"""The execs that run one submission's script, as the shared record shows them. They say when to ask the scheduler."""

import math
from typing import Literal

from aicrun import text
from aicrun.clock import Clock
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict

Activity = Literal["starting", "running", "silent", "closed"]
PULSES_MISSED = 3


class Scripts:
    """One for each task of an array, and on SPUR for each node. Of a requeued job's, only the latest counts."""

    def __init__(self, token: str, clock: Clock) -> None:
        self.token, self.clock = token, clock
        self._latest: dict[tuple[str, str], Record] = {}  # by job id and rank
        self._activities: dict[Record, Activity] = {}
        self._pulses: dict[Record, tuple[str, float]] = {}  # the last that was seen, and since when

    @property
    def records(self) -> list[Record]:
        return list(self._latest.values())

    @property
    def activities(self) -> set[Activity]:
        return set(self._activities.values())

    @property
    def job_ids(self) -> list[str]:
        return list(dict.fromkeys(job_id for job_id, _ in self._latest))

    @property
    def due(self) -> float:
        """When the first of them counts as silent, unless it has pulsed again."""
        pulsing = (record for record, activity in self._activities.items() if activity in ("starting", "running"))
        return min((_end_of(*self._pulses[record]) for record in pulsing), default=math.inf)

    def activity_of(self, record: Record) -> Activity:
        return self._activities[record]

    def of_job(self, job_id: str) -> list[Record]:
        return [record for (job, _), record in self._latest.items() if job == job_id]

    def verdicts(self, job_id: str | None = None) -> list[Verdict]:
        records = self.records if job_id is None else self.of_job(job_id)
        return [verdict for record in records if (verdict := record.verdict())]

    def update(self, scripts: list[Record]) -> set[Activity]:
        """Returns the activities that some exec has just changed to."""
        ours = [record for record in scripts if record.header.parent == self.token]
        for record in sorted(ours, key=lambda record: record.header.serial):
            self._latest[record.header.job, record.header.rank] = record
        before = self._activities
        self._activities = {record: self._activity(record) for record in self._latest.values()}
        return {activity for record, activity in self._activities.items() if activity != before.get(record)}

    def _activity(self, record: Record) -> Activity:
        if self._activities.get(record) == "closed" or record.closing():
            return "closed"
        now, pulse = self.clock.now(), record.last_pulse()
        seen, since = self._pulses.get(record, ("", now))
        if pulse != seen:
            since = now
        self._pulses[record] = pulse, since
        if now >= _end_of(pulse, since) or record.header.creator.alive() is False:
            return "silent"
        return "running" if record.progress().node else "starting"


def _end_of(pulse: str, seen: float) -> float:
    """Return when a pulse is overdue. One that is missing or torn counts as a pulse of one second."""
    interval = pulse.partition(" ")[2]
    return seen + PULSES_MISSED * max(int(interval) if text.is_number(interval) else 1, 1)
