"""What exec does once its command has ended, beside the teardown."""

import contextlib
import os
import time
from collections.abc import Collection, Sequence

from aicrun import messages, programs
from aicrun.containers import shims
from aicrun.containers.context import Context
from aicrun.errors import INFRASTRUCTURE, AicrunError
from aicrun.health import check, incidents
from aicrun.health.history import TRIAL_STAGE, Outcome
from aicrun.health.readings import Reading
from aicrun.node.output import LogFile
from aicrun.probe import Probe, user_name
from aicrun.records import files
from aicrun.records.identity import Process
from aicrun.records.record import Record
from aicrun.records.verdict import Finding, Verdict
from aicrun.runs import processes
from aicrun.runs.teardown import Teardown
from aicrun.schedulers import detect
from aicrun.schedulers.base import Allocation, Pause
from aicrun.settings import Settings

_SHIM_START = 0.3  # a shell may have forked, and not yet become the shim


def await_submitters(record: Record, spared: Collection[Process], pause: Pause) -> None:
    """A script may leave an `srun ... &` behind. Its job is part of the work, so it is not cut short."""
    if record.root.header.kind != "run":
        return
    ours, until = processes.members(record, spared), time.monotonic() + _SHIM_START
    seen = set(ours)
    while ours and (time.monotonic() < until or any(_is_unrecorded_shim(process, record) for process in ours)):
        pause(0.05)
        seen |= (ours := processes.members(record, spared))
    waited = [submission for submission in record.root.submissions() if submission.submitter in seen]
    for submission in waited:
        record.root.mark(f"awaited-{submission.job.token}")
    while any(submission.submitter.alive() for submission in waited):
        pause(0.1)


def _is_unrecorded_shim(process: Process, record: Record) -> bool:
    words = Probe().read_or(f"/proc/{process.pid}/cmdline").split("\0")
    is_shim = "_shim" in words or any(programs.SHIM_FOLDER_PREFIX in word for word in words[1:2])
    submits = any(os.path.basename(word) in shims.SCHEDULER_PROGRAMS for word in words[:7])
    return is_shim and submits and all(process != s.submitter for s in record.root.submissions())


def settle_jobs(ending: Teardown, verdict: Verdict) -> None:
    """The jobs that a bare exec's command submitted. After a success they are its result, and stay."""
    with ending.step():
        jobs = [s.job.id for s in ending.record.submissions() if s.via == "sbatch" and not s.rejected]
        if verdict.code:
            ending.cancel_jobs(verdict)
        elif jobs:
            messages.note(f"left to run: job {', '.join(jobs)}. `aicrun cleanup --run {ending.record.key}` ends that.")


def with_status(verdict: Verdict, status: int | None, *, signalled: bool) -> Verdict:
    """A command that answers a signal with a failure code of its own keeps that code. Cancelled is never 0."""
    if status is None:
        return verdict
    code = status if signalled and status > 0 else verdict.code
    return verdict._replace(code=code, command_code=Verdict.of_command(status).code)


def diagnose(
    verdict: Verdict,
    before: Sequence[Finding],
    readings: Sequence[Reading],
    vendor: str,
    logs: Sequence[LogFile],
    settings: Settings,
) -> Verdict:
    if verdict.source not in ("command", "timeout"):
        return verdict._replace(findings=tuple(before))
    broke = check.after(readings, vendor)
    if verdict.code == 0:
        for finding in broke:
            messages.warn(finding.summary, finding.evidence, "The command passed all the same.")
        return verdict._replace(findings=tuple(broke))
    found = [*broke, *before]
    if logs:
        from aicrun.health import diagnosis

        with contextlib.suppress(OSError):
            blocks = (block for log in logs for block in diagnosis.excerpts(log.alias, log.start))
            hinted = diagnosis.scan(blocks, diagnosis.signatures(settings))
            if any(finding.cause == "gpu-unavailable" for finding in hinted):
                found += check.hints(readings)
            found += hinted
    if broke:  # the kernel's word, unlike a log's, decides the exit code
        reason = f"{verdict.reason}, and its GPU broke meanwhile"
        verdict = verdict._replace(code=INFRASTRUCTURE, source="health", reason=reason, retry=True)
    return verdict._replace(findings=tuple(found))


def explain_binds(verdict: Verdict, record: Record) -> Verdict:
    if verdict.source != "command" or not verdict.code or not files.names(record.path / "binds"):
        return verdict
    from aicrun.containers import squash

    return verdict._replace(findings=(*squash.explain_binds(record), *verdict.findings))


def remember(verdict: Verdict, record: Record, context: Context) -> None:
    """A cancel or a refusal says nothing about the node. Nor does a log that several nodes wrote to."""
    is_trial = any(run.stage.endswith(TRIAL_STAGE) for run in (record.header, record.root.header))
    if verdict.source in ("command", "health", "timeout") and not is_trial:
        own = [f for f in verdict.findings if f.device or context.allocation.node_count == 1]
        result = "failed" if verdict.code else "passed"
        outcome = Outcome(
            verdict.node, result, record.key, verdict.job, record.root.header.stage, user_name(), verdict.gpus
        )
        incidents.record(outcome._replace(finding=own[0] if own else None), context.settings)


def cancel_own_job(allocation: Allocation, settings: Settings) -> None:
    """Last of all, since it ends this process too."""
    if not (allocation.job and allocation.batch):
        return
    job = allocation.job
    try:
        scheduler = detect.of_job(job, settings)
        # In any other state the scheduler is ending or requeuing it, and a cancel would overrule that.
        if any(status.state == "RUNNING" and not status.preempted for status in scheduler.status(job)):
            messages.note(f"cancelling job {job.id}, since this exec was interrupted (--keep-job prevents that)")
            if any(status.state == "RUNNING" for status in scheduler.cancel(job, patience=0)):
                messages.warn(f"job {job.id} is still running after scancel.")
        elif not job.submitted:
            messages.warn(f"job {job.id} was not cancelled: its controller could not be asked.")
    except AicrunError as error:
        messages.warn(f"job {job.id} could not be cancelled: {error}")
