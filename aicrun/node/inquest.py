"""What an exec finds out about its GPUs before the command, and about the command's end afterwards."""

from typing import NamedTuple

from aicrun import messages
from aicrun.containers.context import Context
from aicrun.health import check, kills
from aicrun.health.readings import Reading
from aicrun.node import causes
from aicrun.node.output import LogFile
from aicrun.records.record import Record
from aicrun.records.verdict import Finding, Verdict
from aicrun.schedulers.base import Pause


class _Readings(NamedTuple):
    of: tuple[Reading, ...]


class Inquest:
    """It is made before the command starts, since it compares what it finds with how things were."""

    def __init__(self, record: Record) -> None:
        self.record, self.vendor = record, ""
        self.readings: list[Reading] = []
        self.findings: list[Finding] = []
        self._kills_before = kills.count()

    def check_gpus(self, context: Context, pause: Pause) -> Verdict | None:
        """The verdict, if the command must not start."""
        self.readings, self.findings = check.before(context, self.vendor, pause)
        if self.findings and context.settings.check == "fail":
            return Verdict.infrastructure("health", "the command was not started: its GPUs are not fit to use")
        for finding in self.findings:
            messages.warn(finding.summary, finding.evidence)
        return None

    def share_readings(self) -> None:
        """For an allocation's steps. To take its own would cost each of them time."""
        self.record.write("readings", _Readings(tuple(reading._replace(processes=None) for reading in self.readings)))

    def hold(self, verdict: Verdict, context: Context, logs: list[LogFile], *, is_telling: bool) -> Verdict:
        """For an exec that answers for its GPUs. One whose outcome `is_telling` adds it to the node's history."""
        with causes.as_an_aid():
            verdict = causes.diagnose(verdict, self.findings, self.readings, self.vendor, logs, context.settings)
            if is_telling:
                causes.remember(verdict, self.record, context)
        return verdict

    def hold_for_step(self, verdict: Verdict, context: Context, logs: list[LogFile], host: Record) -> Verdict:
        if not verdict.code:
            return verdict
        shared = host.salvage("readings", _Readings)
        self.readings = list(shared.of) if shared else []
        return self.hold(verdict, context, logs, is_telling=False)

    def hold_for_allocation(self, verdict: Verdict, context: Context) -> Verdict:
        """Its steps count as one outcome, or a passing `echo` would end a broken node's streak of failures."""
        if verdict.source == "health":
            return self.hold(verdict, context, [], is_telling=True)
        with causes.as_an_aid():
            steps = [step.verdict() for step in self.record.children() if step.header.role == "step"]
            ran = [one for one in steps if one and one.source in ("command", "health", "timeout")]
            if ran:
                causes.remember(max(ran, key=lambda one: (bool(one.findings), bool(one.code))), self.record, context)
        return verdict

    def explain_containers(self, verdict: Verdict) -> Verdict:
        return causes.explain_containers(verdict, self.record, self._kills_before)
