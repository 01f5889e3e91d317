"""What an exec finds out about its GPUs before the command, and about the command's end afterwards."""

from typing import NamedTuple

from aicrun import messages
from aicrun.containers.context import Context
from aicrun.health import check, kills
from aicrun.health.readings import Reading
from aicrun.node.ending import causes
from aicrun.node.output import LogFile
from aicrun.node.work import Work
from aicrun.records.record import Record
from aicrun.records.verdict import Finding, Verdict
from aicrun.schedulers.base import Pause


class _Readings(NamedTuple):
    of: tuple[Reading, ...]


class Diagnosis:
    """It is made before the command starts, since it compares what it finds with how things were."""

    def __init__(self, work: Work, record: Record, above: Record | None) -> None:
        self.work, self.record, self.above, self.vendor = work, record, above, ""
        self.readings: list[Reading] = []
        self.findings: list[Finding] = []
        self._kills_before = kills.count()

    def check_gpus(self, context: Context, vendor: str, pause: Pause) -> Verdict | None:
        """Check the GPUs, unless an exec above has, and return a verdict if the command must not start."""
        self.vendor = vendor
        if context.settings.check == "off" or self.above:
            return None
        self.readings, self.findings = check.before(context, self.vendor, pause)
        if self.findings and context.settings.check == "fail":
            return Verdict.infrastructure("health", "the command was not started: its GPUs are not fit to use")
        for finding in self.findings:
            messages.warn(finding.summary, finding.evidence)
        return None

    def broken_gpus(self) -> list[Finding]:
        """Return what has gone wrong with the GPUs since they were checked."""
        return check.after(self.readings, self.vendor)

    def share_readings(self) -> None:
        """For an allocation's steps. To take its own would cost each of them time."""
        self.record.write("readings", _Readings(tuple(reading._replace(processes=None) for reading in self.readings)))

    def explain(self, verdict: Verdict, context: Context | None, logs: list[LogFile], *, is_telling: bool) -> Verdict:
        """Return the verdict with its likely causes. An outcome that `is_telling` goes into the node's history."""
        with causes.as_an_aid():
            verdict = causes.place_by_task(verdict, self.record)
        with causes.as_an_aid():
            if context and self.work.serves_steps and verdict.source != "health":
                self._remember_steps(context)
            elif context and self.above and self.work.role == "step" and verdict.code:
                shared = self.above.try_read("readings", _Readings) or _Readings(())
                verdict = causes.diagnose(verdict, (), shared.of, self.vendor, logs, context.settings)
            elif context and not (self.above or self.work.on_head):
                verdict = causes.diagnose(verdict, self.findings, self.readings, self.vendor, logs, context.settings)
                if is_telling:
                    causes.remember(verdict, self.record, context)
        with causes.as_an_aid():
            return causes.explain_containers(verdict, self.record, self._kills_before)
        return verdict

    def _remember_steps(self, context: Context) -> None:
        """They count as one outcome, or a passing `echo` would end a broken node's streak of failures."""
        steps = [step.verdict() for step in self.record.children() if step.header.role == "step"]
        if ran := [one for one in steps if one and one.source in ("command", "health", "timeout")]:
            causes.remember(max(ran, key=lambda one: (bool(one.findings), bool(one.code))), self.record, context)
