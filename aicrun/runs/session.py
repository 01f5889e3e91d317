"""The session: a process of its own on the head node that sees one `submit` or `run` through.

Whoever typed the command only reads the record. So each can die and be noticed by the other: a
session cancels the run when its client goes, and a client starts a new session that adopts the run.
"""

import contextlib
import json
import os
import time
import traceback
from pathlib import Path

from aicrun import messages, text
from aicrun.errors import INFRASTRUCTURE
from aicrun.health import incidents
from aicrun.health.history import Outcome
from aicrun.records import files
from aicrun.records.record import Record
from aicrun.records.store import Store
from aicrun.records.verdict import Verdict
from aicrun.runs import collect, judge, teardown, watch, worktree
from aicrun.runs.follower import Follower
from aicrun.runs.narrator import Narrator
from aicrun.runs.plan import Plan
from aicrun.runs.submitter import NowhereElse, Submitter

RESUBMISSIONS = 2
_TICK = 0.1


class Session:
    def __init__(self, record: Record, plan: Plan, *, may_start: bool) -> None:
        self.record, self.plan, self.settings, self.may_start = record, plan, plan.settings, may_start
        self.followers: dict[str, Follower] = {}
        self.narrator = Narrator(record)
        self.watch = watch.Watch(watch.sentinel(record), self._queue_limit)
        if plan.client:
            self.watch.checks.append(watch.death_of([plan.client], "the aicrun that started this run was killed"))
        if plan.lease:
            self.watch.checks.append(watch.lease(record, plan.lease))
        if plan.kind == "run":
            limit = text.duration(self.settings.timeout)
            self.watch.checks.append(watch.deadline(self.settings.timeout, f"the run took {limit}, its --timeout"))

    def run(self) -> None:
        try:
            verdict = self.record.verdict() or self._conduct()
        except watch.Ended as ended:
            verdict = ended.verdict
        except Exception as error:  # whatever went wrong, the jobs must not stay
            traceback.print_exc()
            verdict = Verdict.of_error(error)
            if self.followers and isinstance(error, OSError):
                verdict = Verdict.infrastructure("aicrun", f"the state directory failed: {verdict.reason}")
        self._conclude(verdict)

    def _conduct(self) -> Verdict:
        self.watch.check()
        if not self._current():
            if not self.may_start:
                return Verdict.infrastructure("aicrun", "the run's session died before it had submitted anything")
            self._start()
        resubmitted, retried, failed_on = 0, 0, list[str]()
        while True:
            verdict = self._follow()
            self._remember(verdict)
            array = any(follower.submission.job.array for follower in self.followers.values())
            unstarted = self.plan.kind == "submit" and verdict.source == "health" and verdict.command_code is None
            failed_on += [verdict.node] * bool(verdict.node and verdict.findings)
            if self.may_start and unstarted and not array and resubmitted < RESUBMISSIONS:
                resubmitted += 1
                with contextlib.suppress(NowhereElse):
                    self._again(verdict, "trying another node", must_avoid=failed_on)
                    continue
            if not (self.may_start and verdict.retry and retried < self.settings.retries):
                return verdict
            retried += 1
            self._again(verdict, f"retry {retried} of {self.settings.retries}", would_avoid=failed_on)

    def _start(self, **avoiding: list[str]) -> None:
        submitter = Submitter(self.record, self.plan, self.watch)
        if self.plan.repo:
            os.chdir(self.plan.cwd)
            self._enter(worktree.make(self.record, self.plan.repo, self.plan.ref, self.settings, self.watch.pause))
        submitter.submit(**avoiding)

    @staticmethod
    def _enter(tree: worktree.Worktree | None) -> None:
        if tree:
            os.chdir(tree.checkout)
            os.environ["AICRUN_WORKTREE"] = os.environ["PWD"] = str(tree.checkout)

    def _again(self, verdict: Verdict, why: str, **avoiding: list[str]) -> None:
        earlier = self._current()
        self.narrator.await_output(earlier)
        for follower in (f for f in earlier if not f.finished):
            follower.scheduler.cancel(follower.submission.job, teardown.JOB_PATIENCE)
        if verdict.command_code is None and verdict.source == "health":  # the worktree is untouched
            self._enter(worktree.of(self.record))
            Submitter(self.record, self.plan, self.watch).submit(**avoiding)
        else:
            self._start(**avoiding)
        messages.warn(*verdict.explain(), why)
        for follower in earlier:
            self.record.mark(f"replaced-{follower.submission.job.token}")
            del self.followers[follower.submission.job.token]

    def _current(self) -> list[Follower]:
        """Takes up the submissions that are new. A shim writes one again when it learns the job's id."""
        for name in files.names(self.record.path / "jobs"):
            token = name.removesuffix(".json")
            known = self.followers.get(token)
            if (known and (known.submission.job.id or known.verdict)) or self.record.marked(f"replaced-{token}"):
                continue
            submission = self.record.submission(token)
            if submission is None or submission.rejected:
                self.followers.pop(token, None)
            elif known:
                known.submission = submission
            else:
                self.followers[token] = Follower(self.record, submission, self.settings)
        return list(self.followers.values())

    def _follow(self) -> Verdict:
        main_ended = False
        while True:
            followers, execs = self._current(), self.record.execs()
            for follower in (f for f in followers if not f.verdict):
                follower.advance(execs)
            self.narrator.update(followers)
            main = next(f for f in followers if f.submission.via == self.plan.kind)
            if main.verdict:
                others = [f for f in self._current() if f is not main]
                if not main_ended:
                    main_ended = True
                    for follower in others:
                        follower.hurry()
                        follower.advance(execs)
                counted = [f for f in others if self._counts(f)]
                if main.verdict.code:
                    return self._blame(main.verdict, others)
                if all(follower.verdict for follower in counted):
                    return judge.fold([main.verdict, *(f.verdict for f in counted if f.verdict)])
            self.watch.pause(_TICK)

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
        ended = [f.verdict for f in jobs if f.verdict and f.verdict.code]
        for task in (record for record in self.record.execs() if "_" in record.path.name):
            if (
                (own := task.verdict())
                and own.source == "health"
                and not self.record.marked(f"blamed-{task.path.name}")
            ):
                ended.append(own)
                self.record.mark(f"blamed-{task.path.name}")
        cause = next((v for v in ended if v.retry), None)
        if cause:
            reason = f"{verdict.reason} after job {cause.job} failed: {cause.reason}"
            return cause._replace(code=INFRASTRUCTURE, reason=reason, command_code=verdict.command_code)
        for failure in ended:
            messages.note(*failure.explain())
        return verdict

    def _remember(self, verdict: Verdict) -> None:
        """A job's exec keeps its node's history, unless the node fails under it."""
        for finding in (finding for finding in verdict.findings if finding.cause == "node-fail"):
            single = (
                verdict.node
                and not set(verdict.node) & set("[,")
                and all(f.scheduler.queues for f in self.followers.values())
            )
            if single:
                outcome = Outcome(verdict.node, "failed", self.record.key, verdict.job, self.record.run.stage)
                incidents.record(outcome._replace(gpus=verdict.gpus, finding=finding), self.settings)

    def _queue_limit(self) -> Verdict | None:
        limit = self.settings.queue_timeout
        for follower in self.followers.values() if limit else ():
            if not follower.verdict and follower.waiting_for() and time.monotonic() - follower.began > limit:
                follower.refresh()
                if reason := follower.waiting_for():
                    waited = f"the job waited {text.duration(limit)}, its --queue-timeout"
                    return Verdict.timed_out(f"{waited} (reason: {reason})")
        return None

    def _conclude(self, verdict: Verdict) -> None:
        record, ending = self.record, teardown.Teardown(self.record, self.settings)
        with ending.step():
            record.write("verdict", verdict)
        with ending.step():
            self._current()  # a session that adopts a judged run has followed nothing yet
        followers = list(self.followers.values())
        finished = {follower.submission.job.token for follower in followers if follower.finished}
        why = verdict if verdict.code else Verdict.cancelled("the run is over")
        ending.cancel_jobs(why, [follower.submission for follower in followers], finished)
        ending.stop()
        teardown.sweep(Store.of(record), self.settings)  # the command may itself have been `aicrun submit`
        with ending.step():
            for follower in followers:
                follower.look_at_payloads(record.execs())
            self.narrator.await_output(followers)
            verdict = self._placed(verdict)
        with ending.step():
            tree = worktree.of(record)
            if self.plan.collect and followers:
                collect.put_aside(record, tree.checkout if tree else Path(self.plan.cwd), self.plan.collect)
        os.chdir("/")
        ending.remove()
        with ending.step():
            record.write("verdict", verdict)
        ending.warn()
        ending.close()

    def _placed(self, verdict: Verdict) -> Verdict:
        """Say where it ran and where the log is, also for a run that was cut short."""
        main = next((f for f in self.followers.values() if f.submission.via == "submit"), None)
        if main and not verdict.job:
            main.refresh()
            if main.statuses:
                seen = main.judged()
                verdict = verdict._replace(
                    job=seen.job, state=seen.state, node=seen.node, gpus=seen.gpus, command_code=seen.command_code
                )
        if self.plan.kind == "run" and any(
            f.submission.via == "run" and f.job_id == verdict.job for f in self.followers.values()
        ):
            verdict = verdict._replace(job="", state="")  # the command's local job is a detail
        return verdict._replace(log=verdict.log or str(self.record.path / "log")) if self.followers else verdict


def serve(path: str, channel: str) -> int:
    with open(int(channel), "rb") as pipe:
        message = pipe.read()
    if message:  # else another client's session won the race
        record, request = Record(Path(path)), json.loads(message)
        messages.redirect(record.log_message)
        plan = files.decode(Plan, request["plan"])
        os.environ.update(plan.env or {})
        Session(record, plan, may_start=request["may_start"]).run()
    return 0
