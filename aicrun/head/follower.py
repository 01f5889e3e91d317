"""Following one submission to its end, while asking the scheduler as little as possible.

The job's exec says in the shared record that it lives and when it ends. The scheduler is asked
quickly only around those moments.
"""

import signal
import time

from aicrun import messages, text, trace
from aicrun.errors import Unreachable
from aicrun.records import fresh
from aicrun.records.record import Record, Submission
from aicrun.records.verdict import Verdict
from aicrun.runs import judge
from aicrun.schedulers import detect
from aicrun.schedulers.base import JobStatus
from aicrun.settings import Settings

SLOWEST_POLL = 20  # well inside the 300 s for which Slurm remembers an ended job
PULSE_MISSED = 3
LATE_FILES = 65  # a file system that cannot be made to look again may take a minute to show another host's writes
LOOK_AGAIN = 1  # for such files; each look writes to the file server
NEVER_BEGAN = 3  # most jobs that fail without a trace will never leave one
ACCOUNTING_LAG = 60
LOST_REPLY = 5  # a request that was in flight may still be queued at the controller


class Follower:
    def __init__(self, record: Record, submission: Submission, settings: Settings) -> None:
        self.record, self.submission, self.settings = record, submission, settings
        self.scheduler = detect.of_job(submission.job, settings)
        self.statuses: dict[str, JobStatus] = {}
        self.payloads: dict[tuple[str, str], Record] = {}  # by job id and node rank: its latest attempt
        self.verdict: Verdict | None = None
        self.finished = False  # nothing of it is left to cancel
        self.began = time.monotonic()
        self._due, self._delay = self.began + 0.5, 0.25
        self._phases: dict[str, str] = {}
        self._pulses: dict[str, tuple[str, float]] = {}
        self._silent_since: float | None = None
        self._ended_at: float | None = None
        self._missing_since: float | None = None
        self._forgotten_at: float | None = None

    @property
    def job_id(self) -> str:
        return self.submission.job.id or next(iter(self.statuses), "")

    def waiting_for(self) -> str | None:
        """Why it has not begun, if it has not."""
        if self.payloads:
            idle = all(phase == "starting" for phase in self._phases.values())
            return "free GPUs" if idle and self.scheduler.name == "local" else None
        pending = [status for status in self.statuses.values() if status.state in ("PENDING", "CONFIGURING")]
        return pending[0].reason or "no reason given yet" if pending else None

    def hurry(self) -> None:
        self._due, self._delay = time.monotonic(), 0.02

    def advance(self, execs: list[Record]) -> None:
        now = time.monotonic()
        self.look_at_payloads(execs)
        if self._ended_at is None and now >= self._due:
            self._ask(now)
            steady = self._is_busy() and "silent" not in self._phases.values()
            self._delay = SLOWEST_POLL if steady else min(self._delay * 1.5, SLOWEST_POLL)
            self._due = time.monotonic() + self._delay if self._ended_at is None else now
        if self._ended_at is not None and now >= self._due:
            self._due = now + LOOK_AGAIN
            self._judge_if_reported(now - self._ended_at)

    def judged(self) -> Verdict:
        user = self.submission.job.user
        purged = {job_id: JobStatus(job_id, user, "UNKNOWN", False) for job_id, _ in self.payloads}
        statuses = [status for status in (purged | self.statuses).values() if status.runs_script]
        if self.submission.via in ("srun", "salloc"):
            return judge.fold([judge.of_allocation(status) for status in statuses])
        verdicts = []
        for status in statuses:
            log = next((payload.progress().output for payload in self._payloads_of(status)), "")
            verdicts.append(judge.judge(status, self._own_verdict(status))._replace(log=log))
        # Slurm keeps no record of an array task that is cancelled while it waits.
        if (missing := self.submission.tasks - len(verdicts)) > 0 and not any(v.code for v in verdicts):
            return Verdict.cancelled(f"{missing} of the array's tasks never ran")._replace(job=self.job_id)
        verdict = judge.fold(verdicts)
        if len(verdicts) > 1 and (failed := sum(bool(v.code) for v in verdicts)):
            return verdict._replace(reason=f"{verdict.reason} ({failed} of {len(verdicts)} tasks failed)")
        return verdict

    def refresh(self) -> None:
        """Out of turn, for a decision or a report that must not rest on an old answer."""
        with trace.ignoring(Unreachable):
            self.statuses |= {status.id: status for status in self.scheduler.status(self.submission.job)}

    def _judge_if_reported(self, waited: float) -> None:
        """A file counts as missing only if it was looked for after the job had ended."""
        with fresh.tick(by_writing=True):
            self.look_at_payloads(self.record.execs())
            if waited >= self._patience():
                self.verdict = self.judged()

    def _payloads_of(self, status: JobStatus) -> list[Record]:
        return [record for (job_id, _), record in self.payloads.items() if job_id == status.id]

    def _own_verdict(self, status: JobStatus) -> Verdict | None:
        """A success needs the word of every node that ran the script."""
        verdicts = [verdict for record in self._payloads_of(status) if (verdict := record.verdict())]
        complete = len(verdicts) >= self.scheduler.script_copies(status)
        return judge.fold(verdicts) if verdicts and (complete or any(v.code for v in verdicts)) else None

    def _is_busy(self) -> bool:
        return "running" in self._phases.values()

    def look_at_payloads(self, execs: list[Record]) -> None:
        now, prefix = time.monotonic(), f"{self.submission.job.token}-"
        for record in sorted((r for r in execs if r.path.name.startswith(prefix)), key=lambda r: len(r.path.name)):
            job_id, _, rank = record.path.name.removeprefix(prefix).partition(".")[0].partition("-")
            self.payloads[job_id, rank] = record
        earlier = self._phases
        self._phases = {
            record.path.name: "closed" if earlier.get(record.path.name) == "closed" else self._phase(record, now)
            for record in self.payloads.values()
        }
        changed = {phase for name, phase in self._phases.items() if phase != earlier.get(name)}
        # An array is asked about when its last task ends, not after each.
        if "silent" in changed or ("closed" in changed and not self._is_busy()):
            self.hurry()
        elif "running" in changed and len(self._phases) == 1:
            self._due, self._delay = now + SLOWEST_POLL, SLOWEST_POLL

    def _phase(self, record: Record, now: float) -> str:
        if record.closing():
            return "closed"
        pulse, since = self._pulses.get(record.path.name, ("", now))
        if (latest := record.last_pulse()) != pulse:
            since = now
        self._pulses[record.path.name] = latest, since
        if now - since > PULSE_MISSED or record.header.creator.alive() is False:
            return "silent"
        return "running" if record.progress().node else "starting"

    def _ask(self, now: float) -> None:
        job = self.submission.job
        try:
            found = self.scheduler.status(job)
        except Unreachable as error:
            self._unanswered(error, now)
            return
        if self._silent_since is not None:
            messages.note("the scheduler answers again")
            self._silent_since = None
        self.statuses |= {status.id: status for status in found}
        if found:
            self._missing_since = None
            self._identify(found[0])
        if not (job.id or self.statuses):
            self._not_found(now)
        elif all(status.final or judge.is_stuck(status) for status in found) and self._accounted_for(found, now):
            self.statuses = self.statuses or {job.id: JobStatus(job.id, job.user, "UNKNOWN", False)}
            self._ended_at, self.finished = now, all(status.final for status in found)

    def _identify(self, status: JobStatus) -> None:
        """If its submitter could not."""
        job = self.submission.job
        if not job.submitted and status.can_stand_for(job):
            self.submission = self.submission._replace(job=status.identifying(job))
            with trace.ignoring(OSError):
                self.record.note_submission(self.submission)

    def _accounted_for(self, found: list[JobStatus], now: float) -> bool:
        """The controller soon forgets a job that has ended, and an array task by task. Accounting may lag behind it."""
        settled = {status.id for status in self.statuses.values() if status.final or status in found}
        expected = {*self.statuses, *(job_id for job_id, _ in self.payloads)}
        if not self.submission.job.id or (expected <= settled and len(settled) >= max(self.submission.tasks, 1)):
            return True
        with trace.ignoring(Unreachable):
            remembered = self.scheduler.history(self.submission.job)
            if remembered is None:
                return True
            ended = {status.id: status for status in remembered if status.final and status.id not in settled}
            self.statuses |= ended
            settled |= ended.keys()
            if settled and settled >= expected | {status.id for status in remembered}:
                return True
        if self._forgotten_at is None:
            self._forgotten_at = now
            messages.note(f"the controller has forgotten job {self.job_id}; waiting for accounting to say how it ended")
        self._delay = min(self._delay, 2)
        return now - self._forgotten_at > ACCOUNTING_LAG

    def _not_found(self, now: float) -> None:
        """The submitter never learned a job id, and no job carries its token."""
        if self.submission.via not in ("submit", "run") and self.submission.submitter.alive() is not False:
            return
        self._missing_since = self._missing_since or now
        self._delay = min(self._delay, 0.5)
        if now - self._missing_since > LOST_REPLY:
            self.verdict = Verdict.infrastructure("scheduler", "the job never reached the scheduler")

    def _unanswered(self, error: Unreachable, now: float) -> None:
        if self._silent_since is None:
            self._silent_since = now
            messages.warn("the scheduler does not answer, so the job's state is unknown. Still trying.", str(error))
        self._delay = min(self._delay, 3) if not self._is_busy() else self._delay
        limit = self.settings.controller_timeout
        if limit and now - self._silent_since > limit and not self._is_busy():
            own = [verdict for record in self.payloads.values() if (verdict := record.verdict())]
            why = f"the scheduler gave no answer for {text.duration(limit)}"
            unknown = Verdict.infrastructure("scheduler", why)._replace(
                command_code=own[0].command_code if own else None
            )
            self.verdict = judge.fold([*own, unknown])._replace(job=self.job_id, state="UNKNOWN")

    def _patience(self) -> float:
        """How long to wait for the files that are still missing, of jobs that ended in an orderly way."""
        if self.submission.via in ("srun", "salloc"):
            return 0
        patience = 0
        for status in (status for status in self.statuses.values() if status.runs_script):
            payloads, own = self._payloads_of(status), self._own_verdict(status)
            killed = status.signal or status.exit_code == 128 + signal.SIGKILL
            if status.state == "COMPLETED" and (own is None or own.source == "cancel"):
                return LATE_FILES  # what we have, if anything, is an attempt from before a requeue
            if status.state in ("COMPLETED", "FAILED") and not killed and not all(p.closing() for p in payloads):
                return LATE_FILES
            if status.state == "FAILED" and not killed and not payloads:
                patience = NEVER_BEGAN
        return patience
