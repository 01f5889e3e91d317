"""Which of a command's containers and processes outlast its exec, and who keeps them then."""

from collections.abc import Collection

from aicrun import trace
from aicrun.containers.context import Context
from aicrun.errors import AicrunError
from aicrun.node.work import Work
from aicrun.records import files
from aicrun.records.identity import Process
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import processes


class Lasting:
    """`above` is the exec that this one was started under."""

    def __init__(self, work: Work, record: Record, above: Record | None) -> None:
        self.work, self.record, self.above = work, record, above
        self.detaches = False

    def note_detaching(self) -> None:
        """Note that the command itself asks for containers that outlive it."""
        self.detaches = True

    def is_meant(self, verdict: Verdict) -> bool:
        """With `keeps` it stays even after a failure, since a later step may want the logs."""
        if self.work.keeps:
            return self.record.progress().started and verdict.source not in ("cancel", "timeout")
        return self.detaches and not (verdict.code or self.work.script or self.work.stands_in)

    def has_anything(self, spared: Collection[Process]) -> bool:
        return self.detaches or self._has_engines() or bool(processes.members(self.record, spared))

    def leave_to_job(self, verdict: Verdict, context: Context, *, was_warned: bool) -> list[str]:
        """For its later steps. Returns the engines. A user's exec keeps only what is meant to last."""
        job = context.allocation.job
        # A script of --per-node is a step only in name.
        if not (job and context.allocation.has_later_steps and self._has_engines()) or self.work.script:
            return []
        is_free = self.above is None or self.above.header.role == "task"
        has_run_its_course = verdict.source == "command" and not (verdict.code and was_warned)
        if has_run_its_course and (self.work.stands_in or (is_free and self.is_meant(verdict))):
            from aicrun.containers import guard

            with trace.ignoring(AicrunError, OSError):
                return guard.hand_over_to_job(self.record, context, job)
        return []

    def _has_engines(self) -> bool:
        return bool(files.names(self.record.path / "engines"))
