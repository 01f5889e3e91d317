"""All the jobs of a run: the main one, and those that its command submits. Together they give one verdict."""

import time

from aicrun import messages, text
from aicrun.errors import INFRASTRUCTURE
from aicrun.head.follower import Follower
from aicrun.records import files, fresh
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import judge
from aicrun.settings import Settings


class Jobs:
    def __init__(self, record: Record, settings: Settings) -> None:
        self.record, self.settings = record, settings
        self._by_token: dict[str, Follower] = {}
        self._main_ended = False

    @property
    def followers(self) -> list[Follower]:
        return list(self._by_token.values())

    @property
    def main(self) -> Follower | None:
        return next((f for f in self.followers if f.submission.via == self.record.header.kind), None)

    def update(self) -> None:
        """Takes up the submissions that are new. A shim writes one again as it learns what identifies the job."""
        for name in files.names(self.record.path / "jobs"):
            token = name.removesuffix(".json")
            known = self._by_token.get(token)
            if (known and (known.submission.job.submitted or known.verdict)) or self.record.marked(f"replaced-{token}"):
                continue
            submission = self.record.submission(token)
            if submission is None or submission.rejected:
                self._by_token.pop(token, None)
            elif known:
                known.submission = submission
            else:
                self._by_token[token] = Follower(self.record, submission, self.settings)

    def replace_all(self) -> None:
        """Before a retry is put on record, so that a session which adopts the run never finds two attempts."""
        for token in self._by_token:
            self.record.mark(f"replaced-{token}")
        self._by_token, self._main_ended = {}, False

    def advance(self) -> Verdict | None:
        """The run's verdict, once it has one."""
        self._advance_each()
        main = self.main
        if main is None or main.verdict is None:
            return None
        others = [follower for follower in self.followers if follower is not main]
        if not self._main_ended:  # once more, for what the command did in its last moment
            self._main_ended = True
            for follower in others:
                follower.hurry()
            with fresh.tick(by_writing=True):
                return self.advance()
        if main.verdict.code:
            return self._blame(main.verdict, others)
        verdicts = [main.verdict, *(follower.verdict for follower in others if self._counts(follower))]
        return judge.fold(list(filter(None, verdicts))) if all(verdicts) else None

    def overdue(self) -> Verdict | None:
        """For a job that has waited beyond --queue-timeout."""
        limit = self.settings.queue_timeout
        for follower in self.followers if limit else ():
            if not follower.verdict and follower.waiting_for() and time.monotonic() - follower.began > limit:
                follower.refresh()
                if reason := follower.waiting_for():
                    waited = f"the job waited {text.duration(limit)}, its --queue-timeout"
                    return Verdict.timed_out(f"{waited} (reason: {reason})")
        return None

    def placed(self, verdict: Verdict) -> Verdict:
        """Say where it ran and where the log is, also for a run that was cut short."""
        main = self.main
        if main is None:
            return verdict
        if main.submission.via == "run" and verdict.job == main.job_id:
            verdict = verdict._replace(job="", state="")  # the command's local job is a detail
        elif main.submission.via == "submit" and not verdict.job:
            main.refresh()
            seen = main.judged() if main.statuses else verdict
            where = {name: getattr(seen, name) for name in ("job", "state", "node", "gpus", "log", "command_code")}
            verdict = verdict._replace(**where)
        return verdict._replace(log=verdict.log or str(self.record.path / "log"))

    def _advance_each(self) -> None:
        self.update()
        execs = self.record.execs()
        for follower in self.followers:
            if not follower.verdict:
                follower.advance(execs)

    def _counts(self, follower: Follower) -> bool:
        """Not a job whose end the script has seen for itself, or has brought about."""
        token = follower.submission.job.token
        waited_for = follower.submission.via == "sbatch" or self.record.marked(f"awaited-{token}")
        # A branch that was not taken, as `-d afternotok`. If a failure is the reason, that one counts.
        untaken = any(status.reason == "DependencyNeverSatisfied" for status in follower.statuses.values())
        return waited_for and not untaken and not self.record.marked(f"excused-{token}")

    def _blame(self, verdict: Verdict, jobs: list[Follower]) -> Verdict:
        """A failed command may only have passed on the failure of a job or task."""
        if verdict.source != "command":
            return verdict
        failures = [job.verdict for job in jobs if job.verdict and job.verdict.code]
        for task in (record for record in self.record.execs() if "_" in record.path.name):
            own, mark = task.verdict(), f"blamed-{task.path.name}"
            if own and own.source == "health" and not self.record.marked(mark):  # marked, it is an earlier try's
                failures.append(own)
                self.record.mark(mark)
        if cause := next((failure for failure in failures if failure.retry), None):
            reason = f"{verdict.reason} after job {cause.job} failed: {cause.reason}"
            return cause._replace(code=INFRASTRUCTURE, reason=reason, command_code=verdict.command_code)
        for failure in failures:
            messages.note(*failure.explain())
        return verdict
