"""The verdict of a job, from the scheduler's word and the command's own. Success needs both. No I/O here."""

import signal
from collections.abc import Sequence

from aicrun.errors import REFUSED
from aicrun.records.verdict import Finding, Verdict, signal_name
from aicrun.schedulers.base import JobStatus

_HELD = ("REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD")


def is_stuck(status: JobStatus) -> bool:
    """It is alive, but will never run unless somebody steps in."""
    reason = status.reason.replace("_", " ").lower()
    held = status.state == "PENDING" and "requeued" in reason and "held" in reason
    return held or status.state in _HELD or status.reason == "DependencyNeverSatisfied"


def judge(status: JobStatus, own: Verdict | None) -> Verdict:
    """`status` is the last that the scheduler gave: one that is not final or stuck was forgotten afterwards."""
    verdict = _decide(status, own)
    if own and verdict is not own:
        verdict = verdict._replace(command_code=own.command_code, findings=verdict.findings + own.findings)
    known = status.final or is_stuck(status)
    return verdict._replace(
        job=status.id,
        state=(status.state if known else "UNKNOWN") + (f" ({status.reason})" if known and status.reason else ""),
        node=own.node if own and own.node else status.nodes,
        gpus=own.gpus if own else (),
    )


def _decide(status: JobStatus, own: Verdict | None) -> Verdict:
    state, failed = status.state, own if own and own.code else None
    if state in ("NODE_FAIL", "BOOT_FAIL"):
        finding = Finding("node-fail", "node", "the node stopped answering, or was taken down.", f"job state: {state}")
        return Verdict.infrastructure("scheduler", "the job's node failed")._replace(findings=(finding,))
    if state == "PREEMPTED" or (status.preempted and state != "COMPLETED"):
        return Verdict.infrastructure("scheduler", "the job was preempted")
    if state == "REVOKED":
        return failed or Verdict.infrastructure("scheduler", "the federation withdrew the job from this cluster")
    if state in ("TIMEOUT", "DEADLINE"):
        return Verdict.timed_out(f"the job reached its {'time limit' if state == 'TIMEOUT' else 'deadline'}")
    if state == "OUT_OF_MEMORY":
        advice = Finding(
            "host-oom", "code", "the job ran out of host memory.", f"job state: {state}", "Ask for more with --mem."
        )
        code = failed.code if failed else 128 + signal.SIGKILL
        return Verdict(code, "scheduler", "the kernel killed a process of the job", findings=(advice,))
    if state == "CANCELLED":
        return Verdict.cancelled(f"somebody cancelled the job{'' if own else ' before its command ended'}")
    if status.reason == "DependencyNeverSatisfied":
        return Verdict(REFUSED, "scheduler", "the job depends on one that did not end as required")
    if is_stuck(status):
        return Verdict.infrastructure("scheduler", "the job was requeued and held")
    if failed:
        return failed
    if state == "COMPLETED" and own:
        return own
    if not status.final:
        passed = " The command itself exited 0." if own else ""
        return Verdict.infrastructure("scheduler", f"the scheduler forgot the job before saying how it ended.{passed}")
    if 0 < status.signal < signal.SIGRTMIN and not own:  # Slurm puts its own error numbers in this field too
        return Verdict(128 + status.signal, "scheduler", f"the job was ended by {signal_name(status.signal)}")
    if own:
        return Verdict.infrastructure("scheduler", "the command exited 0, but the scheduler reports a failure")
    if status.exit_code > 128:  # a shell's way to report a signal
        return Verdict(status.exit_code, "scheduler", f"the job was ended by {signal_name(status.exit_code - 128)}")
    return Verdict(
        REFUSED,
        "aicrun",
        "the job ended, but its command left no status.\nIf you gave --output or --error, its folder must exist.\n"
        "The node must also see the state directory and aicrun's Python: `aicrun doctor` checks that",
    )


def of_allocation(status: JobStatus) -> Verdict:
    """For a job of srun or salloc, whose command the scheduler waited for itself."""
    code = -status.signal if status.signal else status.exit_code
    return judge(status, Verdict.of_command(code) if status.state in ("COMPLETED", "FAILED") else None)


def fold(verdicts: Sequence[Verdict]) -> Verdict:
    """The first failure that a retry cannot mend, else the first failure, else the first success."""
    return min(verdicts, key=lambda verdict: (verdict.code == 0, verdict.retry))
